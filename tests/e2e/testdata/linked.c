/* Calls both a hooked function and ones that are left to the driver. The image has no headers. */
int printf(const char *format, ...);
int cuInit(unsigned flags);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceTotalMem_v2(unsigned long *bytes, int device);

int main(void)
{
	unsigned long total = 0;
	int device = 0;

	if (cuInit(0) || cuDeviceGet(&device, 0) || cuDeviceTotalMem_v2(&total, device))
		return 1;
	printf("%lu MiB\n", total >> 20);
	return 0;
}

/* The functions of cuBLAS and cuBLASLt whose results are read. `install` has the rest succeed. */
#include <stddef.h>

static int make_handle(void **out)
{
	static char handle;

	*out = &handle;
	return 0;
}

int cublasCreate_v2(void **out) __attribute__((alias("make_handle")));
int cublasLtCreate(void **out) __attribute__((alias("make_handle")));
int cublasLtMatmulDescCreate(void **out) __attribute__((alias("make_handle")));
int cublasLtMatmulPreferenceCreate(void **out) __attribute__((alias("make_handle")));
int cublasLtMatrixLayoutCreate(void **out) __attribute__((alias("make_handle")));

static int get_mode(void *handle __attribute__((unused)), int *mode)
{
	*mode = 0;
	return 0;
}

int cublasGetMathMode(void *handle, int *mode) __attribute__((alias("get_mode")));
int cublasGetPointerMode_v2(void *handle, int *mode) __attribute__((alias("get_mode")));

size_t cublasLtGetVersion(void)
{
	return 120902;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results, int *found)
{
	*found = 1;
	return 0;
}
/* NOLINTEND(misc-unused-parameters) */

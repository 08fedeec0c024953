/*
 * Modules and libraries. Any image loads and has any kernel. Code takes its memory lazily, in each
 * context, at the first launch there. A library belongs to no context.
 *
 * An image that is text may say how much that is, as "code=N" or with PTX's ".global … [N]", and
 * how much stack its kernels need, as "local=N" or with ".local … [N]".
 */
#include "work.h"

struct load {
	struct context *context;
	uint64_t id, bytes;
};

struct module {
	struct object object;
	struct function *functions;
	struct load *loads;
	size_t load_count;
	uint64_t code_bytes; /* 0 for the node's default */
	uint64_t local_bytes;
};

static uint64_t size_in(const char *image, const char *key, const char *directive)
{
	const char *at = strstr(image, key);

	if (at)
		return strtoull(at + strlen(key), NULL, 10);
	for (at = image; (at = strstr(at, directive));) {
		at += strcspn(at, "[;");
		if (*at == '[' && at[1] >= '1' && at[1] <= '9')
			return strtoull(at + 1, NULL, 10);
	}
	return 0;
}

static CUresult load(CUmodule *out, const void *image, bool library)
{
	ENTER();
	if (!library)
		TRY(context_check(current_context));
	REQUIRE(out && image, INVALID_VALUE);
	*out = object_new(KIND_MODULE, sizeof(**out), library ? NULL : current_context);
	(*out)->code_bytes = size_in(image, "code=", ".global");
	(*out)->local_bytes = size_in(image, "local=", ".local");
	return CUDA_SUCCESS;
}

/* The options that follow in some of these mean nothing here. */
SAME_AS(load, cuModuleLoad, (out, image, false), CUmodule *out, const void *image)
SAME_AS(load, cuModuleLoadData, (out, image, false), CUmodule *out, const void *image)
SAME_AS(load, cuModuleLoadDataEx, (out, image, false), CUmodule *out, const void *image)
SAME_AS(load, cuModuleLoadFatBinary, (out, image, false), CUmodule *out, const void *image)
SAME_AS(load, cuLibraryLoadData, (out, image, true), CUmodule *out, const void *image)
SAME_AS(load, cuLibraryLoadFromFile, (out, image, true), CUmodule *out, const void *image)

void module_free(struct module *module)
{
	for (size_t i = 0; i < module->load_count; i++)
		if (module->loads[i].context->id == module->loads[i].id)
			context_give(module->loads[i].context, module->loads[i].bytes);
	for (struct function *function = module->functions; function; function = function->next) {
		free(function->name);
		object_free(function);
	}
	free(module->loads);
	object_free(module);
}

API cuModuleUnload(CUmodule module)
{
	ENTER();
	REQUIRE(object_is(module, KIND_MODULE), INVALID_HANDLE);
	module_free(module);
	return CUDA_SUCCESS;
}

static struct function *function_named(struct module *module, const char *name, bool is_kernel)
{
	struct function *function;

	for (function = module->functions; function; function = function->next)
		if (strcmp(function->name, name) == 0 && function->is_kernel == is_kernel)
			return function;
	function = object_new(KIND_FUNCTION, sizeof(*function), NULL);
	function->module = module;
	function->name = memcpy(host_alloc(strlen(name) + 1), name, strlen(name) + 1);
	function->meets = strcmp(name, "simgpu_meet") == 0;
	function->is_kernel = is_kernel;
	function->local_bytes = module->local_bytes;
	function->next = module->functions;
	return module->functions = function;
}

static CUresult get_function(CUfunction *out, CUmodule module, const char *name, bool is_kernel)
{
	ENTER();
	REQUIRE(out && name, INVALID_VALUE);
	REQUIRE(object_is(module, KIND_MODULE), INVALID_HANDLE);
	*out = function_named(module, name, is_kernel);
	return CUDA_SUCCESS;
}

SAME_AS(cuModuleUnload, cuLibraryUnload, (module), CUmodule module)
SAME_AS(get_function, cuModuleGetFunction, (out, module, name, false), CUfunction *out,
        CUmodule module, const char *name)
SAME_AS(get_function, cuLibraryGetKernel, (out, module, name, true), CUfunction *out,
        CUmodule module, const char *name)

API cuKernelGetFunction(CUfunction *out, CUfunction kernel)
{
	ENTER_CONTEXT();
	REQUIRE(out && object_is(kernel, KIND_FUNCTION), INVALID_HANDLE);
	*out = function_named(kernel->module, kernel->name, false);
	return CUDA_SUCCESS;
}

API cuModuleGetLoadingMode(int *mode)
{
	ENTER();
	REQUIRE(mode, INVALID_VALUE);
	*mode = 2; /* lazy */
	return CUDA_SUCCESS;
}

/* A CUkernel can be launched as a CUfunction, but each has its own call for attributes. */
static CUresult get_attribute(int *out, int attribute, CUfunction function, bool is_kernel)
{
	enum { MOST_THREADS = 0, LOCAL_BYTES = 3 };

	ENTER();
	REQUIRE(out && object_is(function, KIND_FUNCTION) && function->is_kernel == is_kernel,
	        INVALID_HANDLE);
	*out = attribute == MOST_THREADS ? 1024 : 0;
	if (attribute == LOCAL_BYTES)
		*out = (int)function->local_bytes;
	return CUDA_SUCCESS;
}

SAME_AS(get_attribute, cuFuncGetAttribute, (out, attribute, function, false), int *out,
        int attribute, CUfunction function)
SAME_AS(get_attribute, cuKernelGetAttribute, (out, attribute, kernel, true), int *out,
        int attribute, CUfunction kernel)

static CUresult accept_setting(CUfunction function)
{
	ENTER();
	REQUIRE(object_is(function, KIND_FUNCTION), INVALID_HANDLE);
	return CUDA_SUCCESS;
}

SAME_AS(accept_setting, cuFuncSetAttribute, (function), CUfunction function)
SAME_AS(accept_setting, cuFuncSetCacheConfig, (function), CUfunction function)
SAME_AS(accept_setting, cuFuncSetBlockShape, (function), CUfunction function)
SAME_AS(accept_setting, cuFuncSetSharedSize, (function), CUfunction function)
SAME_AS(accept_setting, cuParamSetSize, (function), CUfunction function)

static CUresult module_load(struct module *module, struct context *context)
{
	REQUIRE(!module->object.context || module->object.context == context, INVALID_HANDLE);
	for (size_t i = 0; i < module->load_count; i++)
		if (module->loads[i].id == context->id)
			return CUDA_SUCCESS;

	uint64_t bytes = module->code_bytes ?: LOAD(node->knobs.module_cost);

	TRY(context_take(context, bytes));
	module->loads = host_grow(module->loads, module->load_count + 1, sizeof(struct load));
	module->loads[module->load_count++] = (struct load){context, context->id, bytes};
	return CUDA_SUCCESS;
}

API cuLibraryGetModule(CUmodule *out, CUmodule library)
{
	ENTER_CONTEXT();
	REQUIRE(out && object_is(library, KIND_MODULE), INVALID_HANDLE);
	*out = library;
	return module_load(library, context);
}

CUresult function_load(struct function *function, struct context *context)
{
	REQUIRE(object_is(function, KIND_FUNCTION), INVALID_HANDLE);
	if (function->loaded_in != context->id)
		TRY(module_load(function->module, context));
	function->loaded_in = context->id;
	return CUDA_SUCCESS;
}

/*
 * Modules and libraries. Any image loads and has any kernel. Code takes its memory lazily, in each
 * context, at the first launch there: N bytes if the image is the text "code=N". A library belongs
 * to no context.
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
};

/* The N of a text that begins with `key`, such as "code=", or else 0. */
static uint64_t number_after(const char *key, const char *text)
{
	return strncmp(text, key, strlen(key)) ? 0 : strtoull(text + strlen(key), NULL, 10);
}

static CUresult load(CUmodule *out, const void *image, bool library)
{
	ENTER();
	if (!library)
		TRY(context_check(current_context));
	REQUIRE(out && image, INVALID_VALUE);
	*out = object_new(KIND_MODULE, sizeof(**out), library ? NULL : current_context);
	(*out)->code_bytes = number_after("code=", image);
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

API cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name)
{
	ENTER();
	REQUIRE(out && name, INVALID_VALUE);
	REQUIRE(object_is(module, KIND_MODULE), INVALID_HANDLE);
	for (*out = module->functions; *out; *out = (*out)->next)
		if (strcmp((*out)->name, name) == 0)
			return CUDA_SUCCESS;

	struct function *function = object_new(KIND_FUNCTION, sizeof(*function), NULL);

	function->module = module;
	function->name = memcpy(host_alloc(strlen(name) + 1), name, strlen(name) + 1);
	function->meets = strcmp(name, "simgpu_meet") == 0;
	function->next = module->functions;
	*out = module->functions = function;
	return CUDA_SUCCESS;
}

SAME_AS(cuModuleUnload, cuLibraryUnload, (module), CUmodule module)
SAME_AS(cuModuleGetFunction, cuLibraryGetKernel, (out, module, name), CUfunction *out,
        CUmodule module, const char *name)

API cuKernelGetFunction(CUfunction *out, CUfunction kernel)
{
	ENTER_CONTEXT();
	REQUIRE(out && object_is(kernel, KIND_FUNCTION), INVALID_HANDLE);
	*out = kernel;
	return CUDA_SUCCESS;
}

API cuModuleGetLoadingMode(int *mode)
{
	ENTER();
	REQUIRE(mode, INVALID_VALUE);
	*mode = 2; /* lazy */
	return CUDA_SUCCESS;
}

API cuFuncGetAttribute(int *out, int attribute, CUfunction function)
{
	ENTER();
	REQUIRE(out && object_is(function, KIND_FUNCTION), INVALID_HANDLE);
	*out = attribute == 0 ? 1024 : 0; /* the most threads in a block; it needs nothing else */
	return CUDA_SUCCESS;
}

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

CUresult function_load(struct function *function, struct context *context)
{
	REQUIRE(object_is(function, KIND_FUNCTION), INVALID_HANDLE);
	if (function->loaded_in == context->id)
		return CUDA_SUCCESS;

	struct module *module = function->module;
	size_t i = 0;

	REQUIRE(!module->object.context || module->object.context == context, INVALID_HANDLE);
	while (i < module->load_count && module->loads[i].id != context->id)
		i++;
	if (i == module->load_count) {
		uint64_t bytes = module->code_bytes ?: LOAD(node->knobs.module_cost);

		TRY(context_take(context, bytes));
		module->loads = host_grow(module->loads, ++module->load_count, sizeof(struct load));
		module->loads[i] = (struct load){context, context->id, bytes};
	}
	function->loaded_in = context->id;
	return CUDA_SUCCESS;
}

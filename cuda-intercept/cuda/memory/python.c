#include "cuda/memory/python.h"

#include <dlfcn.h>

__asm__(".pushsection .rodata\n"
        "caches_text: .incbin \"cuda-intercept/cuda/memory/caches.py\"\n"
        ".byte 0\n"
        ".popsection");
extern const char caches_text[] __attribute__((visibility("hidden")));

enum { FILE_INPUT = 257, BUFFER_WRITE = 0x200 };

/* X(result, name, parameters...). Objects and states are opaque to us. */
#define PYTHON_CALLS(X)                                                                            \
	X(int, Py_IsInitialized, void)                                                             \
	X(void, Py_DecRef, void *)                                                                 \
	X(void *, PyDict_New, void)                                                                \
	X(void *, PyDict_GetItemString, void *, const char *)                                      \
	X(int, PyDict_SetItemString, void *, const char *, void *)                                 \
	X(void, PyErr_Clear, void)                                                                 \
	X(void *, PyEval_SaveThread, void)                                                         \
	X(void, PyEval_RestoreThread, void *)                                                      \
	X(int, PyGILState_Ensure, void)                                                            \
	X(void, PyGILState_Release, int)                                                           \
	X(void *, PyGILState_GetThisThreadState, void)                                             \
	X(void *, PyInterpreterState_Main, void)                                                   \
	X(void *, PyInterpreterState_GetDict, void *)                                              \
	X(void *, PyMemoryView_FromMemory, char *, long, int)                                      \
	X(void *, PyObject_CallFunction, void *, const char *, ...)                                \
	X(int, PyObject_IsTrue, void *)                                                            \
	X(void *, PyRun_StringFlags, const char *, int, void *, void *, void *)

#define PYTHON_FIELD(result, name, ...) result (*(name))(__VA_ARGS__);
static struct {
	PYTHON_CALLS(PYTHON_FIELD)
	void *(*running_state)(void); /* of the thread that holds the lock */
} python;

static bool found; /* set once `python` is, which is then constant */
static char ending;

static bool bind_python(void)
{
	bool whole = true;

#define BIND_PYTHON(result, name, ...) whole &= (python.name = dlsym(RTLD_DEFAULT, #name)) != NULL;
	PYTHON_CALLS(BIND_PYTHON)
	python.running_state = dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked")
	                           ?: dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");
	return whole && python.running_state && python.Py_IsInitialized();
}

bool python_find(void)
{
	static bool looking;

	if (!LOAD(found) && SWAP_IF(looking, &(bool){false}, true)) {
		STORE(found, dlsym(RTLD_DEFAULT, "Py_IsInitialized") && bind_python());
		dlerror();
		STORE(looking, false);
	}
	return LOAD(found);
}

bool python_is_ending(void)
{
	return LOAD(found) && (LOAD(ending) || !python.Py_IsInitialized());
}

/* Gives caches.py's `ask`, or NULL. The interpreter keeps it where the program does not look. */
static void *load_caches(void)
{
	void *kept = python.PyInterpreterState_GetDict(python.PyInterpreterState_Main());
	void *names = kept ? python.PyDict_GetItemString(kept, "gpu-shared") : NULL;

	if (kept && !names && (names = python.PyDict_New())) {
		void *view = python.PyMemoryView_FromMemory(&ending, 1, BUFFER_WRITE);

		if (view && python.PyDict_SetItemString(names, "ending", view) == 0 &&
		    python.PyDict_SetItemString(kept, "gpu-shared", names) == 0)
			python.Py_DecRef(
			    python.PyRun_StringFlags(caches_text, FILE_INPUT, names, names, NULL));
		python.PyErr_Clear();
		python.Py_DecRef(view);
		python.Py_DecRef(names);
		names = python.PyDict_GetItemString(kept, "gpu-shared");
	}
	return names ? python.PyDict_GetItemString(names, "ask") : NULL;
}

bool python_empty_caches(CUdevice device, bool (*enter)(void), void (*leave)(void))
{
	if (!LOAD(found))
		return true;
	if (python_is_ending())
		return false;

	int state = python.PyGILState_Ensure();
	void *ask = load_caches();
	bool asked = false;

	if (ask && enter()) {
		void *result = python.PyObject_CallFunction(ask, "i", device);

		leave();
		asked = result && python.PyObject_IsTrue(result) == 1;
		python.Py_DecRef(result);
	}
	python.PyErr_Clear();
	python.PyGILState_Release(state);
	return asked;
}

void *python_unlock(void)
{
	void *own = LOAD(found) ? python.PyGILState_GetThisThreadState() : NULL;

	return own && own == python.running_state() ? python.PyEval_SaveThread() : NULL;
}

void python_relock(void *state)
{
	if (state)
		python.PyEval_RestoreThread(state);
}

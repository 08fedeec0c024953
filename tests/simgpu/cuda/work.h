/* Work for a card: what streams run, and what captures and graphs record. */
#ifndef SIMGPU_CUDA_WORK_H
#define SIMGPU_CUDA_WORK_H

#include "memory.h"

struct work {
	enum node_type type;
	union {
		struct {
			struct function *function;
			struct op op;
		} kernel;
		struct {
			CUdeviceptr to, from;
			uint64_t size;
			uint32_t value, width; /* of a memset's elements */
		} copy;
		struct {
			void (*function)(void *);
			void (*callback)(CUstream, CUresult, void *);
			CUstream handle;
			void *data;
		} host;
		struct event *event;
		struct allocation *memory;
		struct graph *child;
	};
};

/* A point in a context's queue. It counts as passed once the context has gone. */
struct mark {
	struct context *context;
	uint64_t id, ops;
};

static inline struct mark mark_of(struct context *context, uint64_t ops)
{
	return (struct mark){context, context->id, ops};
}

static inline bool queue_idle(const struct context *context)
{
	return context->queue.retired == context->queue.tail;
}

/* Waits while the queue is full. The event, if any, gets the time at which the op ends. */
CUresult queue_push(struct stream *stream, const struct op *op, struct event *event);

/* Holds back the stream's context until the mark is passed and the host work, if any, has run. */
CUresult queue_hold(struct stream *stream, struct mark until, const struct work *host);

bool queue_passed(struct mark mark);
void queue_wait(struct mark mark);
void queue_close(struct context *context);

/* Resolves the default streams' names, and checks the stream's context. */
CUresult stream_find(CUstream handle, struct stream **out);

/* The same, for a call that puts work in the stream or waits for it. */
CUresult stream_use(CUstream handle, struct stream **out);

/* Runs the work, or records it if the stream is capturing. Both may wait. */
CUresult stream_submit(struct stream *stream, const struct work *work);
CUresult stream_run(struct stream *stream, const struct work *work);

enum { CAPTURE_SEATS = 16 };

/* How much work of each of a capture's streams is known to come first. */
struct progress {
	uint32_t of[CAPTURE_SEATS];
};

struct event {
	struct object object;
	unsigned flags;
	bool recorded;
	struct mark mark;
	uint64_t time;
	uint64_t capture_id; /* if it was last recorded in a capture */
	struct progress progress;
};

CUresult event_record(struct stream *stream, struct event *event);
CUresult event_await(struct stream *stream, struct event *event);

extern unsigned capture_count;

CUresult capture_add(struct stream *stream, const struct work *work);
CUresult capture_record(struct stream *stream, struct event *event);
CUresult capture_await(struct stream *stream, struct event *event);
void capture_abandon(struct stream *stream);

/* Each returns an error, and breaks the captures concerned, if the call is not allowed now. */
CUresult capture_forbid_unsafe_call(void);
CUresult capture_forbid_stream(struct stream *stream);
CUresult capture_forbid_context(const struct context *context);
CUresult capture_forbid_legacy(const struct context *context);
CUresult capture_forbid_event(const struct event *event);

struct graph_node {
	struct object object;
	struct work work;
	const struct graph_node *original; /* that it was copied from */
	TAILQ_ENTRY(graph_node) link;
};

/* Nodes run in the order in which they were added, which their dependencies always allow. */
struct graph {
	struct object object;
	TAILQ_HEAD(, graph_node) nodes;
	size_t count;
	bool has_memory;
	uint64_t flags;      /* of an executable graph */
	struct graph *other; /* a graph with memory nodes, and its one executable graph */
};

struct graph *graph_new(enum kind kind);
struct graph_node *graph_add(struct graph *graph, const struct work *work);
struct graph *graph_copy(struct graph *graph, enum kind kind);
void graph_clear(struct graph *graph);
void graph_free(struct graph *graph);

struct function {
	struct object object;
	struct module *module;
	char *name;
	bool meets;
	bool is_kernel; /* a library's CUkernel */
	uint64_t local_bytes;
	uint64_t loaded_in;   /* the id of a context that is known to hold its code */
	uint64_t old_args[4]; /* from cuParamSet* */
	struct function *next;
};

/* Takes the memory of the function's module in the context, if this is its first launch there. */
CUresult function_load(struct function *function, struct context *context);
void module_free(struct module *module);

CUresult kernel_work(struct function *function, void **params, void **extra, struct work *out);
CUresult copy_run(const struct work *work);

#endif

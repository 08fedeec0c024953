"""The checks' kernels, as PTX that the driver compiles for any card from Maxwell on.

Each module has one kernel, `spin`, which is busy for as many nanoseconds as its parameter says.
"""

TEMPLATE = """
.version 6.0
.target sm_50
.address_size 64
{globals}
.visible .entry spin(.param .u64 nanoseconds)
{{
    .reg .u64 %rd<8>;
    .reg .pred %p<1>;
    {locals}
    ld.param.u64 %rd0, [nanoseconds];
    mov.u64 %rd1, %globaltimer;
    {first}
AGAIN:
    mov.u64 %rd2, %globaltimer;
    sub.u64 %rd3, %rd2, %rd1;
    setp.lt.u64 %p0, %rd3, %rd0;
    @%p0 bra AGAIN;
    ret;
}}
"""

# Stores the duration and loads it again. The two addresses are equal, but the compiler cannot know
# that, so it must keep the array.
THROUGH_THE_STACK = """
    mov.u64 %rd4, depot;
    and.b64 %rd5, %rd1, 56;
    add.u64 %rd4, %rd4, %rd5;
    st.local.u64 [%rd4], %rd0;
    shr.u64 %rd6, %rd0, 60;
    and.b64 %rd6, %rd6, 8;
    add.u64 %rd7, %rd4, %rd6;
    ld.local.u64 %rd0, [%rd7];
"""

SPIN = TEMPLATE.format(globals="", locals="", first="").encode()


def with_stack(size: int) -> bytes:
    """Return a module whose kernel needs that much local memory in each thread."""
    array = f".local .align 8 .b8 depot[{size}];"
    return TEMPLATE.format(globals="", locals=array, first=THROUGH_THE_STACK).encode()


def with_data(size: int) -> bytes:
    """Return a module that takes that much of the card when it is loaded, as much code would."""
    array = f".visible .global .align 8 .b8 ballast[{size}];"
    store = "st.global.u64 [ballast], %rd1;"
    return TEMPLATE.format(globals=array, locals="", first=store).encode()

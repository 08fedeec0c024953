#include "cuda/driver/driver.h"

/* cuda/init.c fills these in when the library is loaded. */
struct driver driver;
struct launch_routes launch_routes;

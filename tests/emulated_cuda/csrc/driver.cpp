// The CUDA runtime, NCCL, and the little of the driver and cuBLAS that torch calls. The parts are
// headers of one translation unit, which compiles several times faster than many would.
#include "copies.h"
#include "devices.h"
#include "launches.h"
#include "memory.h"
#include "nccl_calls.h"
#include "streams.h"

/* The C API, for C99 and later and for any language that can call C. Link everkernel::c. See docs/embedding.md.
 *
 * Each function does what the C++ function of that name does, and returns a status. After a failure its outputs are
 * unchanged, and if `error` is not NULL, `*error` is a new handle with the text. Give every handle to
 * everkernel_release, in any order.
 *
 * Set the `size` of a struct to its sizeof, and zero what you do not use: zero is always the default. Later versions
 * add fields at the end, and programs that do not know them keep working. NULL for options means all defaults.
 */
#pragma once

#include <everkernel/c/decoding.h>
#include <everkernel/c/runtime.h>
#include <everkernel/c/tasks.h>

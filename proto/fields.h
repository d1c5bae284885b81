// Copying the fields that have one name in a struct and in a message.
#pragma once

#include <optional>

// Copy an optional member into the message's field of the same name, and back.
#define GPUADMIT_PUT(message, from, field) \
  if ((from).field)                        \
  (message).set_##field(*(from).field)
#define GPUADMIT_GET(message, field) \
  ((message).has_##field() ? std::optional((message).field()) : std::nullopt)
// For lists of fields with the same name and type on both sides: each copies from `in` to `out`.
#define GPUADMIT_SET(field) out.set_##field(in.field);
#define GPUADMIT_SET_IF(field) GPUADMIT_PUT(out, in, field);
#define GPUADMIT_READ(field) out.field = in.field();
#define GPUADMIT_READ_IF(field) out.field = GPUADMIT_GET(in, field);

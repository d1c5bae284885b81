// What a keeper asks of its engine over HTTP. Each call blocks.
#pragma once

#include <stop_token>

#include "client/serve/settings/orders.pb.h"
#include "core/base/units.h"

namespace gpuadmit::serve {

Status await_ready(const Start& start, const std::stop_token& stop);
Status put_to_sleep(const Start& start, const std::stop_token& stop);
Status wake_up(const Start& start, const std::stop_token& stop);

}  // namespace gpuadmit::serve

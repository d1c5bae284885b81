// What a keeper asks of its engine over HTTP. Each call blocks.
#pragma once

#include <stop_token>

#include "client/serve/settings/orders.pb.h"
#include "core/base/units.h"

namespace gpuadmit::serve {

// One that nothing listens on now. It is below the range that the kernel gives to clients.
Result<std::uint16_t> choose_port();
bool is_listened_on(const char* address, std::uint32_t port);

Status await_ready(const Start& start, const std::stop_token& stop);
Status put_to_sleep(const Start& start, const std::stop_token& stop);
Status wake_up(const Start& start, const std::stop_token& stop);

}  // namespace gpuadmit::serve

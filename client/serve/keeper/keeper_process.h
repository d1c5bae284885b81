// A keeper as `serve` sees it: a child process, its channel, and the pipe with its engine's output.
#pragma once

#include <functional>

#include "client/serve/base/loop.h"
#include "client/serve/policy/model.h"

namespace gpuadmit::serve {

// `on_line` gets each line of output, made printable.
Result<std::unique_ptr<Keeper>> spawn_keeper(asio::io_context& io, const std::string& socket,
                                             Model& model, Start start,
                                             std::function<void(const std::string&)> on_line);

}  // namespace gpuadmit::serve

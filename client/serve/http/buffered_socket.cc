#include "client/serve/http/buffered_socket.h"

namespace gpuadmit::serve {

std::shared_ptr<BufferedSocket> BufferedSocket::of(Socket accepted, Listener& listener) {
  auto self = std::make_shared<BufferedSocket>(std::move(accepted));
  self->listener_ = &listener;
  self->begin();
  return self;
}

std::shared_ptr<BufferedSocket> BufferedSocket::connect(asio::io_context& io, std::uint16_t port,
                                                        Listener& listener) {
  auto self = std::make_shared<BufferedSocket>(Socket(io));
  self->listener_ = &listener;
  self->socket_.async_connect({asio::ip::address_v4::loopback(), port},
                              [self](const error_code& error) {
                                if (error || self->is_closed_) {
                                  return self->end(error);
                                }
                                self->begin();
                                self->flush();
                              });
  return self;
}

void BufferedSocket::begin() {
  has_connected_ = true;
  error_code ignored;
  socket_.set_option(asio::ip::tcp::no_delay(true), ignored);
  resume_reading();
}

void BufferedSocket::resume_reading() {
  if (is_reading_ || is_closed_ || !has_connected_ || input_.size() >= kHighWater) {
    return;
  }
  is_reading_ = true;
  socket_.async_read_some(
      asio::buffer(block_.get(), kBlock),
      [this, self = shared_from_this()](const error_code& error, std::size_t count) {
        is_reading_ = false;
        if (error || listener_ == nullptr) {
          return end(error);
        }
        input_.append(block_.get(), count);
        listener_->on_input();
        resume_reading();
      });
}

// A peer that has stopped reading may have answered first, so the end is left to the reader.
std::size_t BufferedSocket::write(std::string_view data) {
  const ssize_t count =
      ::send(socket_.native_handle(), data.data(), data.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count < 0 && errno != EAGAIN && errno != EINTR) {
    is_broken_ = true;
    return data.size();
  }
  return count < 0 ? 0 : static_cast<std::size_t>(count);
}

void BufferedSocket::send(std::string_view data) {
  if (is_closed_ || is_broken_ || data.empty()) {
    return;
  }
  const bool is_first = has_connected_ && unsent() == 0;
  data.remove_prefix(is_first ? write(data) : 0);
  output_.append(data);
  if (is_first && !data.empty()) {
    await_room();
  }
}

void BufferedSocket::await_room() {
  stalled_since_ = now();
  socket_.async_wait(Socket::wait_write,
                     [this, self = shared_from_this()](const error_code& error) {
                       if (error || is_closed_) {
                         return end(error);
                       }
                       flush();
                     });
}

void BufferedSocket::flush() {
  output_.erase(0, write(output_));
  if (!output_.empty()) {
    return await_room();
  }
  output_.shrink_to_fit();
  stalled_since_ = core::kNever;
  if (ends_output_) {
    end_output();
  }
  if (listener_ != nullptr) {
    listener_->on_sent();
  }
}

void BufferedSocket::end_output() {
  ends_output_ = true;
  if (error_code ignored; unsent() == 0) {
    socket_.shutdown(Socket::shutdown_send, ignored);
  }
}

void BufferedSocket::end(const error_code& why) {
  Listener* listener = listener_;
  close();
  if (listener != nullptr) {
    listener->on_end(why);
  }
}

void BufferedSocket::close() {
  is_closed_ = true;
  listener_ = nullptr;
  error_code ignored;
  socket_.close(ignored);
}

}  // namespace gpuadmit::serve

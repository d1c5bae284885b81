// Client::acquire as programs that were linked against the first release call it.
#include "client/client.h"

namespace gpuadmit {

// AcquireRequest as programs of the first release lay it out. It must not change.
struct FirstReleaseRequest {
  Bytes bytes;
  std::optional<Bytes> max_bytes;
  std::vector<std::string> devices;
  std::optional<Capability> min_capability;
  std::uint32_t gpu_count;
  std::int32_t priority;
  std::string label;
  Duration wait;
  std::string request_id;
  std::optional<std::uint32_t> pid;
  bool adopt, lease_only;
  std::optional<Duration> ttl;
  std::uint32_t processes, streams;
  bool pack, gate;
  std::optional<Duration> gate_timeout;
};

// Those programs call this as Client::acquire, whose `this` is passed as the first argument.
Result<Grant, Failure> acquire_of_first_release(
    const Client& client, const FirstReleaseRequest& in,
    const std::stop_token&
        stop) asm("_ZNK8gpuadmit6Client7acquireERKNS_14AcquireRequestERKSt10stop_token");
Result<Grant, Failure> acquire_of_first_release(const Client& client, const FirstReleaseRequest& in,
                                                const std::stop_token& stop) {
  AcquireRequest request{in.bytes,      in.max_bytes,   in.devices, in.min_capability,
                         in.gpu_count,  in.priority,    in.label,   in.wait,
                         in.request_id, in.pid,         in.adopt,   in.lease_only,
                         in.ttl,        in.processes,   in.streams, in.pack,
                         in.gate,       in.gate_timeout};
  request.accepts_mig.reset();
  return client.acquire(request, stop);
}

}  // namespace gpuadmit

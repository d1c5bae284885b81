#include "client/kubernetes/allocation.h"

#include <algorithm>
#include <cmath>

namespace gpuadmit::kubernetes {
namespace {

constexpr int kMostPods = 256;
constexpr int kMostProcesses = 1024;

struct Parameters {
  std::uint32_t processes = 1;
  bool enforce = false;
};

Status read_parameters(const google::protobuf::Value& given, Parameters& parameters) {
  if (!given.has_struct_value()) {
    return invalid(quote(to_json(given)), " is not a map, such as {enforce: true}");
  }
  for (const auto& [key, value] : given.struct_value().fields()) {
    if (key == "enforce") {
      if (!value.has_bool_value()) {
        return invalid("enforce: ", to_json(value), " is not true or false, without quotes");
      }
      parameters.enforce = value.bool_value();
    } else if (key == "processes") {
      const double number = value.number_value();
      if (number < 1 || number > kMostProcesses || number != std::floor(number)) {
        return invalid("processes: ", to_json(value), " is not a whole number from 1 to ",
                       kMostProcesses, ", without quotes");
      }
      parameters.processes = static_cast<std::uint32_t>(number);
    } else if (key != "apiVersion" && key != "kind") {
      return invalid(quote(key), " is unknown; there are enforce and processes");
    }
  }
  return Done{};
}

// "gpu/large" is the alternative "large" of the request "gpu".
std::string main_request(const std::string& request) {
  return request.substr(0, request.find('/'));
}

// The claim's own override those of its class.
Result<Parameters> parameters_for(const std::string& request, const Claim::Devices& devices) {
  Parameters parameters;
  for (const std::string_view source : {"FromClass", "FromClaim"}) {
    for (const Claim::Config& config : devices.config()) {
      const auto names = [&](const std::string& name) {
        return name == request || name == main_request(request);
      };
      if (config.source() != source || config.opaque().driver() != kDriver ||
          !(config.requests().empty() || std::ranges::any_of(config.requests(), names))) {
        continue;
      }
      if (const Status read = read_parameters(config.opaque().parameters(), parameters); !read) {
        return prefixed(source == "FromClass" ? "the DeviceClass's parameters" : "parameters",
                        read.error());
      }
    }
  }
  return parameters;
}

Result<ClaimRecord::Part> part_of(const Claim::Allocated& result, std::uint32_t processes,
                                  const std::vector<GpuRecord>& gpus) {
  const auto gpu = std::ranges::find(gpus, result.device(),
                                     [](const GpuRecord& one) { return device_name(one.uuid()); });
  if (gpu == gpus.end()) {
    return invalid("this node has no GPU ", quote(result.device()), "; delete the pod");
  }
  if (result.admin_access()) {
    return invalid("adminAccess is not supported, since it would use memory without a grant");
  }
  const auto& consumed = result.consumed_capacity();
  if (!consumed.contains("memory")) {
    return invalid("it was allocated no size; ", kTurnOnSharing);
  }
  const std::optional<Bytes> size = parse_quantity(consumed.at("memory"));
  if (!size) {
    return invalid("memory: ", quote(consumed.at("memory")), " is not a whole number of bytes");
  }
  const Bytes contexts = processes * gpu->resource_profile().terms().driver_fixed_bytes();
  if (*size <= contexts) {
    return invalid("memory: ", consumed.at("memory"), " is too small. It includes ", processes,
                   processes == 1 ? " CUDA context" : " CUDA contexts", ", so ask for ",
                   (contexts + kMiB - 1) / kMiB, "Mi more than the pod allocates");
  }
  ClaimRecord::Part part;
  part.set_request(main_request(result.request()));
  part.set_pool(result.pool());
  part.set_device(result.device());
  part.set_uuid(gpu->uuid());
  part.set_bytes(*size - contexts);
  part.set_processes(processes);
  return part;
}

Status check_usable_together(const ClaimRecord& record) {
  for (const ClaimRecord::Part& part : record.parts()) {
    if (part.uuid().starts_with("MIG-") &&
        std::ranges::count(record.parts(), part.uuid(), &ClaimRecord::Part::uuid) <
            record.parts_size()) {
      return invalid("it was allocated the MIG instance ", part.uuid(),
                     " beside another device, and a ",
                     "process can use an instance only alone; give each request the selector ",
                     "!device.attributes['gpuadmit'].mig, or each container its own claim");
    }
  }
  return Done{};
}

// A limit is one size, for each of its GPUs.
Status check_limitable(const ClaimRecord& record) {
  for (const ClaimRecord::Part& part : record.parts()) {
    if (part.bytes() != record.parts(0).bytes() ||
        std::ranges::count(record.parts(), part.uuid(), &ClaimRecord::Part::uuid) > 1) {
      return invalid(
          "with enforce, a claim's requests need one size and distinct GPUs; add a ",
          "constraint with distinctAttribute: gpuadmit/uuid, or give each container its own claim");
    }
  }
  return Done{};
}

}  // namespace

bool is_in_use(const Claim& claim, const std::string& node) {
  const auto is_here = [&](const Claim::Allocated& one) {
    return one.driver() == kDriver && one.pool() == pool_name(node, one.device());
  };
  return !claim.status().reserved_for().empty() &&
         std::ranges::any_of(claim.status().allocation().devices().results(), is_here);
}

bool has_same_devices(const Claim& claim, const ClaimRecord& record) {
  std::vector<std::string> devices;
  for (const Claim::Allocated& result : claim.status().allocation().devices().results()) {
    if (result.driver() == kDriver) {
      devices.push_back(result.device());
    }
  }
  return std::ranges::equal(devices, record.parts(), {}, {}, &ClaimRecord::Part::device);
}

Status read_allocation(const Claim& claim, const std::vector<GpuRecord>& gpus,
                       ClaimRecord& record) {
  const Claim::Devices& devices = claim.status().allocation().devices();
  for (const Claim::Allocated& result : devices.results()) {
    if (result.driver() == kDriver) {
      GPUADMIT_ASSIGN(const Parameters parameters, parameters_for(result.request(), devices));
      GPUADMIT_ASSIGN(*record.add_parts(), part_of(result, parameters.processes, gpus));
      record.set_enforce(record.enforce() || parameters.enforce);
    }
  }
  record.set_shareable(
      std::ranges::count(claim.metadata().owner_references(), "Pod", &Metadata::Owner::kind) == 0);
  add_pods(claim, record);
  if (record.pods().empty()) {
    return invalid("it is reserved for no pod; a claim of a group of pods is not supported");
  }
  GPUADMIT_TRY(check_usable_together(record));
  return record.enforce() ? check_limitable(record) : Done{};
}

void add_pods(const Claim& claim, ClaimRecord& record) {
  const auto& consumers = claim.status().reserved_for();
  auto& pods = *record.mutable_pods();
  for (const Claim::Consumer& consumer : consumers) {
    if (consumer.resource() == "pods" && std::ranges::count(pods, consumer.uid()) == 0) {
      record.add_pods(consumer.uid());
    }
  }
  for (auto pod = pods.begin(); pods.size() > kMostPods && pod != pods.end();) {
    pod =
        std::ranges::count(consumers, *pod, &Claim::Consumer::uid) == 0 ? pods.erase(pod) : pod + 1;
  }
}

}  // namespace gpuadmit::kubernetes

#include "client/kubernetes/claim_grants.h"

#include <algorithm>

namespace gpuadmit::kubernetes {
namespace {

constexpr Duration kAnswerLimit = std::chrono::seconds(5);
constexpr std::size_t kLongestLabel = 256;

// The claim's bytes follow, and then a random part, since an id that has ended never grants again.
std::string id_prefix(const std::string& uid, int index) {
  return cat("claim:", uid, ":", index, ":");
}

struct Origin {
  std::string uid;
  Bytes bytes = 0;
};

std::optional<Origin> claim_of(const v1::Grant& grant) {
  const auto fields = split(grant.request_id(), ":");
  if (fields.size() != 5 || fields[0] != "claim" || !is_uid(fields[1])) {
    return std::nullopt;
  }
  return Origin{std::string(fields[1]), parse_integer<Bytes>(fields[3]).value_or(0)};
}

bool serves(const v1::Grant& grant, const ClaimRecord& record, int index) {
  return grant.request_id().starts_with(id_prefix(record.uid(), index)) &&
         grant.devices(0).uuid() == record.parts(index).uuid();
}

bool has_pods(const v1::Grant& grant, const ClaimRecord& record) {
  return std::ranges::is_permutation(grant.pods(), record.pods());
}

bool is_held(const ClaimRecord& record, const Grants& grants) {
  bool held = std::ssize(grants) == record.parts_size();
  for (int index = 0; index < record.parts_size(); ++index) {
    held = held && std::ranges::any_of(grants, [&](const v1::Grant& grant) {
             return serves(grant, record, index) && has_pods(grant, record);
           });
  }
  return held;
}

template <class Response>
Result<v1::Grant> grant_in(const Result<Response>& response) {
  GPUADMIT_TRY(response);
  if (response->has_refusal()) {
    const v1::Refusal& refusal = response->refusal();
    std::vector<std::string> words;
    for (const std::string_view word : split(refusal.arithmetic(), " \n")) {
      words.emplace_back(word);
    }
    return failure(ErrorCode::kRefused, "the host's daemon refuses: ", refusal.message(),
                   words.empty() ? "" : cat(" (", join(words, " "), ")"));
  }
  return response->grant();
}

}  // namespace

bool uses_gpu(const Grants& grants) {
  return std::ranges::any_of(grants,
                             [](const v1::Grant& one) { return one.devices(0).used_bytes() > 0; });
}

Bytes least_size(const Grants& grants) {
  return std::ranges::min_element(grants, {}, &v1::Grant::bytes)->bytes();
}

ClaimGrants::ClaimGrants(const std::string& socket, std::stop_token stop)
    : daemon_(socket, Duration::zero()),
      options_{.stop = std::move(stop), .answer_limit = kAnswerLimit} {}

Result<v1::GetStatusResponse> ClaimGrants::status(bool fresh) {
  v1::GetStatusRequest request;
  request.set_fresh(fresh);
  return daemon_.call(request, options_);
}

Result<std::vector<GpuRecord>> ClaimGrants::gpus() {
  GPUADMIT_ASSIGN(const auto page, daemon_.call(v1::ListRecordsRequest(), options_));
  return std::vector<GpuRecord>(page.records().begin(), page.records().end());
}

// Anyone may choose an id like a claim's, but only an admin may name pods.
Result<Grants> ClaimGrants::grants_of_pods() {
  Grants found;
  v1::ListGrantsRequest request;
  do {
    GPUADMIT_ASSIGN(const auto page, daemon_.call(request, options_));
    std::ranges::copy_if(page.grants(), std::back_inserter(found),
                         [](const v1::Grant& grant) { return !grant.pods().empty(); });
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return found;
}

Result<std::map<std::string, Grants>> ClaimGrants::list() {
  GPUADMIT_ASSIGN(const Grants grants, grants_of_pods());
  std::map<std::string, Grants> found;
  for (const v1::Grant& grant : grants) {
    if (const auto claim = claim_of(grant)) {
      found[claim->uid].push_back(grant);
    }
  }
  return found;
}

Result<std::map<std::string, Unclaimed>> ClaimGrants::unclaimed(
    const v1::GetStatusResponse& status) {
  GPUADMIT_ASSIGN(const Grants grants, grants_of_pods());
  std::map<std::string, Unclaimed> found;
  for (const v1::DeviceStatus& gpu : status.devices()) {
    Unclaimed& sum = found[gpu.uuid()];
    for (const v1::Grant& grant : grants) {
      if (std::ranges::count(grant.devices(), gpu.uuid(), &v1::GrantDevice::uuid) > 0) {
        const auto claim = claim_of(grant);
        const Bytes contexts = std::max(grant.processes(), 1U) * gpu.driver_fixed_bytes();
        sum.bytes += claim ? saturating_sub(grant.bytes(), claim->bytes) : grant.bytes() + contexts;
        sum.grants += claim ? 0U : 1U;
      }
    }
  }
  return found;
}

Result<v1::Grant> ClaimGrants::acquire(const ClaimRecord& record, int index,
                                       Clock::time_point until, const std::stop_token& stop) {
  const ClaimRecord::Part& part = record.parts(index);
  const auto left = std::chrono::floor<Duration>(until - std::min(until, Clock::now()));
  v1::AcquireRequest request;
  request.set_bytes(part.bytes());
  request.add_devices(part.uuid());
  request.set_processes(part.processes());
  request.set_label(record.name().substr(0, kLongestLabel));
  request.set_request_id(
      cat(id_prefix(record.uid(), index), part.bytes(), ":", detail::random_request_id()));
  request.set_wait_ms(static_cast<std::uint64_t>(left.count()));
  *request.mutable_pods() = record.pods();
  return grant_in(daemon_.acquire(request, stop));
}

Result<v1::Grant> ClaimGrants::bind(const v1::Grant& grant, const ClaimRecord& record) {
  v1::SetPodsRequest request;
  request.set_grant_id(grant.id());
  *request.mutable_pods() = record.pods();
  return has_pods(grant, record) ? grant : grant_in(daemon_.call(request, options_));
}

Result<Grants> ClaimGrants::hold(const ClaimRecord& record, Clock::time_point until,
                                 const Grants& listed, const std::stop_token& stop) {
  Grants rest = listed;
  if (!is_held(record, listed)) {
    GPUADMIT_ASSIGN(auto all, list());
    rest = all[record.uid()];
  }
  std::vector<std::optional<v1::Grant>> kept;
  for (int index = 0; index < record.parts_size(); ++index) {
    const auto grant = std::ranges::find_if(
        rest, [&](const v1::Grant& one) { return serves(one, record, index); });
    kept.emplace_back();
    if (grant != rest.end()) {
      GPUADMIT_ASSIGN(kept.back(), bind(*grant, record));
      rest.erase(grant);
    }
  }
  for (const v1::Grant& grant : rest) {
    GPUADMIT_TRY(daemon_.release(grant.id(), options_));
  }
  Grants held;
  for (const std::optional<v1::Grant>& grant : kept) {
    const auto index = static_cast<int>(held.size());
    GPUADMIT_ASSIGN(held.emplace_back(), grant ? *grant : acquire(record, index, until, stop));
  }
  return held;
}

Status ClaimGrants::release(const std::string& uid) {
  GPUADMIT_ASSIGN(auto all, list());
  for (const v1::Grant& grant : all[uid]) {
    GPUADMIT_TRY(daemon_.release(grant.id(), options_));
  }
  return Done{};
}

Result<v1::Grant> ClaimGrants::report_limit(const v1::Grant& grant, Bytes limit, bool attached) {
  if (grant.limit_bytes() == limit && (grant.enforced() || !attached)) {
    return grant;
  }
  v1::ReportLimitRequest request;
  request.set_grant_id(grant.id());
  request.set_bytes(limit);
  request.set_attached(attached);
  return grant_in(daemon_.call(request, options_));
}

Result<v1::Grant> ClaimGrants::report_count(const v1::Grant& grant, std::uint64_t raises,
                                            Bytes allocated) {
  v1::ReportLimitRequest request;
  request.set_grant_id(grant.id());
  request.set_bytes(grant.limit_bytes());
  request.set_raises(raises);
  request.add_allocated_bytes(allocated);
  return grant_in(daemon_.call(request, options_));
}

}  // namespace gpuadmit::kubernetes

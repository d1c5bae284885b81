#include "daemon/rpc/history_reader.h"

#include <algorithm>

#include "daemon/usage/report.h"
#include "daemon/usage/usage_file.h"
#include "proto/convert.h"

namespace gpuadmit::daemon {
namespace {

constexpr SharedLimit kMostReads{256, 64};

// Empty stands for every device.
Result<std::string> resolve(const std::string& device, const PublishedRecords& published) {
  if (device.empty()) {
    return device;
  }
  const auto index = core::select_device(device, published.names);
  if (!index) {
    return prefixed("device", index.error());
  }
  return published.names[*index].uuid;
}

Status current_records(const PublishedRecords& published, const v1::ListRecordsRequest& in,
                       v1::ListRecordsResponse& out) {
  GPUADMIT_ASSIGN(const std::string device, resolve(in.device(), published));
  GPUADMIT_ASSIGN(const std::int64_t skipped, store::parse_page_token(in.page_token()));
  std::vector<std::shared_ptr<const core::Record>> records;
  for (std::size_t i = 0; i < published.records.size(); ++i) {
    if (device.empty() || published.names[i].uuid == device) {
      records.push_back(published.records[i]);
    }
  }
  std::ranges::stable_sort(records, {}, &core::Record::device_ordinal);
  for (auto i = static_cast<std::size_t>(skipped); i < records.size(); ++i) {
    if (out.records_size() == store::page_size(in.page_size())) {
      out.set_next_page_token(cat(i));
      break;
    }
    *out.add_records() = to_api(*records[i]);
  }
  return Done{};
}

}  // namespace

void HistoryReader::read_history(const std::string& device, const CallPtr& call, Reader reader) {
  const auto id = resolve(device, *board_.read());
  const Status counted = id ? reads_.take(call->caller(), kMostReads) : id.error();
  if (!counted) {
    call->finish(counted);
    return;
  }
  loop_->post([this, call, id = *id, reader = std::move(reader)] {
    auto history = store::History::open(state_dir_);
    const Status read = history ? reader(*history, id) : history.error();
    reads_.give_back(call->caller());
    call->finish(read);
  });
}

void HistoryReader::list_records(const v1::ListRecordsRequest& in, v1::ListRecordsResponse& out,
                                 const CallPtr& call) {
  if (!in.all()) {
    call->finish(current_records(*board_.read(), in, out));
    return;
  }
  read_history(in.device(), call, [&](store::History& history, const std::string& device) {
    return history.all_records(in, device, out);
  });
}

void HistoryReader::list_events(const v1::ListEventsRequest& in, v1::ListEventsResponse& out,
                                const CallPtr& call) {
  read_history(in.device(), call, [&](store::History& history, const std::string& device) {
    return history.events(in, device, out);
  });
}

void HistoryReader::get_usage(const v1::GetUsageRequest& in, v1::GetUsageResponse& out,
                              const CallPtr& call) {
  if (const Status counted = reads_.take(call->caller(), kMostReads); !counted) {
    call->finish(counted);
    return;
  }
  const Loop::Task answer = [this, &in, &out, call] {
    const Status read = call->cancelled() ? failure(ErrorCode::kCancelled, "the caller has gone")
                                          : usage::report(usage::usage_path(state_dir_), in,
                                                          call->caller().owner.user, out);
    reads_.give_back(call->caller());
    call->finish(read);
  };
  store_usage_([loop = loop_, &out, answer](const std::string& problem) {
    out.set_problem(problem);
    loop->post(answer);
  });
}

}  // namespace gpuadmit::daemon

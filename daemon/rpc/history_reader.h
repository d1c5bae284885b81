// Answers the calls for records, events and usage, for which the ledger never waits.
#pragma once

#include "daemon/coordinator/call.h"
#include "daemon/coordinator/record_board.h"
#include "daemon/rpc/usage_limit.h"
#include "daemon/store/history.h"
#include "daemon/usage/recorder.h"

namespace gpuadmit::daemon {

// Its methods may be called from any thread, and finish the call themselves.
class HistoryReader {
 public:
  // Stores the usage up to now, and then runs the task on any thread.
  using StoreUsage = std::function<void(usage::Recorder::Then)>;

  HistoryReader(std::string state_dir, const RecordBoard& board, StoreUsage store_usage)
      : state_dir_(std::move(state_dir)), board_(board), store_usage_(std::move(store_usage)) {}

  void list_records(const v1::ListRecordsRequest& in, v1::ListRecordsResponse& out,
                    const CallPtr& call);
  void list_events(const v1::ListEventsRequest& in, v1::ListEventsResponse& out,
                   const CallPtr& call);
  void get_usage(const v1::GetUsageRequest& in, v1::GetUsageResponse& out, const CallPtr& call);

 private:
  using Reader = std::function<Status(store::History&, const std::string& device)>;
  void read_history(const std::string& device, const CallPtr& call, Reader reader);

  const std::string state_dir_;
  const RecordBoard& board_;
  const StoreUsage store_usage_;
  UsageLimit reads_{"reads of the history under way"};
  // The usage's thread may still hand it a task when the server has gone.
  const std::shared_ptr<Loop> loop_ = std::make_shared<Loop>();
  LoopThread thread_{*loop_};
};

}  // namespace gpuadmit::daemon

// Answers the calls for records and events, which never wait for the ledger.
#pragma once

#include "daemon/coordinator/call.h"
#include "daemon/coordinator/record_board.h"
#include "daemon/rpc/usage_limit.h"
#include "daemon/store/history.h"

namespace gpuadmit::daemon {

// Its methods may be called from any thread, and finish the call themselves.
class HistoryReader {
 public:
  HistoryReader(std::string state_dir, const RecordBoard& board)
      : state_dir_(std::move(state_dir)), board_(board) {}

  void list_records(const v1::ListRecordsRequest& in, v1::ListRecordsResponse& out,
                    const CallPtr& call);
  void list_events(const v1::ListEventsRequest& in, v1::ListEventsResponse& out,
                   const CallPtr& call);

 private:
  using Reader = std::function<Status(store::History&, const std::string& device)>;
  void read_history(const std::string& device, const CallPtr& call, Reader reader);

  const std::string state_dir_;
  const RecordBoard& board_;
  UsageLimit reads_{"reads of the history under way", {256, 64}};
  Loop loop_;
  LoopThread thread_{loop_};
};

}  // namespace gpuadmit::daemon

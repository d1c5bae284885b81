// The calls that never touch the ledger: records and events.
#pragma once

#include <thread>

#include "daemon/coordinator/call.h"
#include "daemon/coordinator/record_board.h"
#include "daemon/rpc/tally.h"
#include "daemon/store/history.h"

namespace gpuadmit::daemon {

// Its methods may be called from any thread, and finish the call themselves.
class Archive {
 public:
  Archive(std::string state_dir, const RecordBoard& board);
  ~Archive();

  void list_records(const v1::ListRecordsRequest& in, v1::ListRecordsResponse& out,
                    const CallPtr& call);
  void list_events(const v1::ListEventsRequest& in, v1::ListEventsResponse& out,
                   const CallPtr& call);

 private:
  using Reader = std::function<Status(store::History&, const std::string& device)>;
  void read_history(const std::string& device, const CallPtr& call, Reader reader);

  const std::string state_dir_;
  const RecordBoard& board_;
  Tally reads_{"reads of the history under way", {256, 64}};
  Loop loop_;
  std::thread thread_;
};

}  // namespace gpuadmit::daemon

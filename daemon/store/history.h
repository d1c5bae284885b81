// Reads records and events through a connection of its own, so that the ledger never waits for it.
#pragma once

#include <string>

#include "daemon/store/database.h"
#include "gpuadmit/v1/devices.pb.h"

namespace gpuadmit::store {

inline constexpr std::uint32_t kLargestPage = 1000;

inline int page_size(std::uint32_t asked) {
  return static_cast<int>(asked == 0 ? kLargestPage : std::min(asked, kLargestPage));
}

Error bad_page_token(const std::string& token);
// A token is the number of the last row of the page before.
Result<std::int64_t> parse_page_token(const std::string& token);

class History {
 public:
  static Result<History> open(const std::string& directory);

  // `device` is an id, or empty for all.
  Status all_records(const v1::ListRecordsRequest& request, const std::string& device,
                     v1::ListRecordsResponse& response);
  Status events(const v1::ListEventsRequest& request, const std::string& device,
                v1::ListEventsResponse& response);

 private:
  explicit History(Database database) : database_(std::move(database)) {}
  Database database_;
};

}  // namespace gpuadmit::store

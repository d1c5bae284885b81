#include "daemon/store/history.h"

#include <algorithm>
#include <limits>

#include "core/base/check.h"
#include "daemon/store/state.pb.h"
#include "daemon/store/store.h"

namespace gpuadmit::store {
namespace {

// Well under the 4 MiB that gRPC clients accept by default.
constexpr std::size_t kMostPageBytes = kMiB;

Status explain_read(const Status& read) {
  return read ? read
              : failure(ErrorCode::kInternal, "cannot read the database: ", read.error().message);
}

bool matches(const v1::Event& event, const v1::ListEventsRequest& request,
             const std::string& device) {
  const auto& named = event.device_uuids();
  return event.time_unix_ms() >= request.since_unix_ms() &&
         (device.empty() || named.empty() ||
          std::find(named.begin(), named.end(), device) != named.end());
}

// Raises `after` until only the last so many events that match are above it.
Status skip_to_last(Database& database, const v1::ListEventsRequest& request,
                    const std::string& device, std::int64_t& after) {
  std::uint32_t left = request.last();
  v1::Event event;
  const auto count = [&](std::int64_t key, std::string_view value) {
    if (event.ParseFromArray(value.data(), static_cast<int>(value.size())) &&
        matches(event, request, device) && --left == 0) {
      after = key - 1;
    }
    return left > 0;
  };
  return database.scan(Table::kEvents, after, Database::Order::kDescending, count);
}

}  // namespace

Error bad_page_token(const std::string& token) {
  return invalid("page_token: ", quote(token), " is not from an earlier page");
}

Result<std::int64_t> parse_page_token(const std::string& token) {
  const auto key = token.empty() ? 0 : parse_integer<std::int64_t>(token);
  if (!key || *key < 0) {
    return bad_page_token(token);
  }
  return *key;
}

Result<History> History::open(const std::string& directory) {
  if (!os::exists(database_path(directory))) {
    return os::system_error(cat("no daemon has stored anything at ", database_path(directory)));
  }
  auto database = Database::open(database_path(directory), Database::Mode::kReadOnly);
  if (!database) {
    return explain(directory, database.error());
  }
  return History(*std::move(database));
}

Status History::all_records(const v1::ListRecordsRequest& request, const std::string& device,
                            v1::ListRecordsResponse& response) {
  GPUADMIT_ASSIGN(const std::int64_t after, parse_page_token(request.page_token()));
  const auto add = [&](std::int64_t key, const state::Record& row) {
    if (!device.empty() && row.device() != device) {
      return true;
    }
    if (response.records_size() == page_size(request.page_size())) {
      response.set_next_page_token(cat(key - 1));
      return false;
    }
    *response.add_records() = row.record();
    return true;
  };
  return explain_read(scan_as<state::Record>(database_, Table::kRecords, after, add));
}

Status History::events(const v1::ListEventsRequest& request, const std::string& device,
                       v1::ListEventsResponse& response) {
  GPUADMIT_ASSIGN(std::int64_t after, parse_page_token(request.page_token()));
  after = std::max(after, static_cast<std::int64_t>(std::min<std::uint64_t>(
                              request.after_sequence(), std::numeric_limits<std::int64_t>::max())));
  if (request.last() > 0 && request.page_token().empty()) {
    GPUADMIT_TRY(explain_read(skip_to_last(database_, request, device, after)));
  }
  std::size_t bytes = 0;
  const auto add = [&](std::int64_t key, const v1::Event& event) {
    if (!matches(event, request, device)) {
      return true;
    }
    if (response.events_size() == page_size(request.page_size()) || bytes > kMostPageBytes) {
      response.set_next_page_token(cat(key - 1));
      return false;
    }
    bytes += event.ByteSizeLong();
    *response.add_events() = event;
    return true;
  };
  return explain_read(scan_as<v1::Event>(database_, Table::kEvents, after, add));
}

}  // namespace gpuadmit::store

// Servers that do less than any daemon could, to show what a call costs before it decides anything.
#include <absl/synchronization/mutex.h>
#include <grpcpp/grpcpp.h>
#include <sqlite3.h>

#include <mutex>
#include <optional>

#include "gpuadmit/v1/admission.grpc.pb.h"
#include "tests/bench/measures.h"

namespace gpuadmit::bench {
namespace {

// The least that SQLite can do for a call: one row on one page, without fsync.
class OneRow {
 public:
  explicit OneRow(const std::string& path) {
    const char* setup =
        "PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
        "PRAGMA wal_autocheckpoint = 8000; CREATE TABLE calls (count); INSERT INTO calls VALUES "
        "(0)";
    require(sqlite3_open(path.c_str(), &connection_) == SQLITE_OK &&
                sqlite3_exec(connection_, setup, nullptr, nullptr, nullptr) == SQLITE_OK &&
                sqlite3_prepare_v2(connection_, "UPDATE calls SET count = count + 1", -1, &update_,
                                   nullptr) == SQLITE_OK,
            "cannot make " + path);
  }

  void commit() {
    const std::scoped_lock lock(mutex_);
    require(sqlite3_step(update_) == SQLITE_DONE && sqlite3_reset(update_) == SQLITE_OK,
            "a commit failed");
  }

 private:
  std::mutex mutex_;
  sqlite3* connection_ = nullptr;
  sqlite3_stmt* update_ = nullptr;
};

struct Floor : v1::Admission::CallbackService {
  grpc::ServerUnaryReactor* Acquire(grpc::CallbackServerContext* context,
                                    const v1::AcquireRequest* /*request*/,
                                    v1::AcquireResponse* response) override {
    *response = answer;
    return finish(context);
  }

  grpc::ServerUnaryReactor* Release(grpc::CallbackServerContext* context,
                                    const v1::ReleaseRequest* request,
                                    v1::ReleaseResponse* response) override {
    response->set_released(request->has_grant_id());
    return finish(context);
  }

  grpc::ServerUnaryReactor* finish(grpc::CallbackServerContext* context) {
    if (row) {
      row->commit();
    }
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

  v1::AcquireResponse answer;
  std::optional<OneRow> row;
};

}  // namespace

void serve_floor(const std::string& kind, const std::string& socket, const std::string& answer) {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  Floor floor;
  floor.answer.ParseFromString(answer);
  if (kind == "committing") {
    floor.row.emplace(socket + ".db");
  }
  grpc::ServerBuilder builder;
  builder.AddListeningPort("unix:" + socket, grpc::InsecureServerCredentials());
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.RegisterService(&floor).BuildAndStart()->Wait();
}

}  // namespace gpuadmit::bench

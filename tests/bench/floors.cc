// Servers that do less than any daemon could, to show what a call costs before it decides anything.
#include <grpcpp/grpcpp.h>
#include <sqlite3.h>

#include <optional>

#include "daemon/rpc/transport.h"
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
    require(sqlite3_step(update_) == SQLITE_DONE && sqlite3_reset(update_) == SQLITE_OK,
            "a commit failed");
  }

 private:
  sqlite3* connection_ = nullptr;
  sqlite3_stmt* update_ = nullptr;
};

// One thread reads each call, commits and answers, with no switch to another in between.
struct Floor {
  template <class In, class Out, class Method>
  void await_call(Method method, const Out& answer) {
    struct Rpc {
      grpc::ServerContext context;
      In request;
      grpc::ServerAsyncResponseWriter<Out> writer{&context};
    };
    const auto rpc = std::make_shared<Rpc>();
    auto* const arrived = new daemon::Completion([=, this, &answer](bool /*ok*/) {
      if (row) {
        row->commit();
      }
      rpc->writer.Finish(answer, grpc::Status::OK, new daemon::Completion([rpc](bool /*ok*/) {}));
      await_call<In>(method, answer);
    });
    (service.*method)(&rpc->context, &rpc->request, &rpc->writer, queue.get(), queue.get(),
                      arrived);
  }

  v1::Admission::AsyncService service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::optional<OneRow> row;
};

}  // namespace

void serve_floor(const std::string& kind, const std::string& socket, const std::string& answer) {
  Floor floor;
  if (kind == "committing") {
    floor.row.emplace(socket + ".db");
  }
  grpc::ServerBuilder builder;
  daemon::configure_transport(builder);
  builder.AddListeningPort("unix:" + socket, grpc::InsecureServerCredentials());
  floor.queue = builder.RegisterService(&floor.service).AddCompletionQueue();
  const auto server = builder.BuildAndStart();

  v1::AcquireResponse granted;
  require(granted.ParseFromString(answer), "the daemon's answer cannot be read");
  v1::ReleaseResponse released;
  released.set_released(kind != "empty");
  floor.await_call<v1::AcquireRequest>(&v1::Admission::AsyncService::RequestAcquire, granted);
  floor.await_call<v1::ReleaseRequest>(&v1::Admission::AsyncService::RequestRelease, released);
  daemon::Completion::run_all(*floor.queue);
}

}  // namespace gpuadmit::bench

// Round trips to the daemon, to its floor and to its peers.
#include <grpcpp/create_channel.h>
#include <hiredis/hiredis.h>

#include <future>

#include "core/base/text.h"
#include "core/base/units.h"
#include "gpuadmit/v1/admission.grpc.pb.h"
#include "tests/bench/etcd.grpc.pb.h"
#include "tests/bench/measures.h"

namespace gpuadmit::bench {
namespace {

constexpr Bytes kSize = kGiB;
constexpr Bytes kCapacity = 76 * kGiB;
constexpr int kWarmUpPairs = 50;

class Caller {
 public:
  virtual ~Caller() = default;
  virtual void take(const std::string& request_id) = 0;
  virtual void give_back(const std::string& request_id) = 0;
};

template <class Service>
class GrpcCaller : public Caller {
 protected:
  using Stub = typename Service::Stub;

  explicit GrpcCaller(const std::string& target) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    stub_ = Service::NewStub(
        grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments));
  }

  template <class Request, class Response>
  Response call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request) {
    grpc::ClientContext context;
    Response response;
    const grpc::Status status = ((*stub_).*method)(&context, request, &response);
    require(status.ok(), status.error_message());
    return response;
  }

 private:
  std::unique_ptr<Stub> stub_;
};

class EmptyCaller : public GrpcCaller<v1::Admission> {
 public:
  explicit EmptyCaller(const std::string& socket) : GrpcCaller("unix:" + socket) {}
  void take(const std::string& /*request_id*/) override {
    call(&Stub::Release, v1::ReleaseRequest());
  }
  void give_back(const std::string& request_id) override { take(request_id); }
};

class DaemonCaller : public GrpcCaller<v1::Admission> {
 public:
  explicit DaemonCaller(const std::string& socket) : GrpcCaller("unix:" + socket) {}
  void take(const std::string& request_id) override {
    v1::AcquireRequest request;
    request.set_bytes(kSize);
    request.set_request_id(request_id);
    answer = call(&Stub::Acquire, request);
    require(answer.has_grant(), answer.refusal().message());
    release_.set_grant_id(answer.grant().id());
  }
  void give_back(const std::string& /*request_id*/) override {
    require(call(&Stub::Release, release_).released(), "nothing was released");
  }

  v1::AcquireResponse answer;

 private:
  v1::ReleaseRequest release_;
};

// etcd's best case: the client knows the total already, so one compare-and-swap is enough.
class EtcdCaller : public GrpcCaller<etcdserverpb::KV> {
 public:
  EtcdCaller(const std::string& port, std::string name)
      : GrpcCaller("127.0.0.1:" + port), total_key_(std::move(name)) {}
  void take(const std::string& request_id) override { change(request_id, true); }
  void give_back(const std::string& request_id) override { change(request_id, false); }

 private:
  void change(const std::string& request_id, bool takes) {
    using etcdserverpb::Change;
    Change txn;
    Change::Condition& unchanged = *txn.add_conditions();
    unchanged.set_key(total_key_);
    unchanged.set_version(version_++);
    Change::Entry& total = *txn.add_steps()->mutable_put();
    total.set_key(total_key_);
    total.set_value(cat(takes ? kSize : 0));
    if (takes) {
      Change::Entry& grant = *txn.add_steps()->mutable_put();
      grant.set_key(request_id);
      grant.set_value(cat(kSize));
    } else {
      txn.add_steps()->mutable_erase()->set_key(request_id);
    }
    require(call(&Stub::Txn, txn).succeeded(), "etcd's condition failed");
  }

  std::string total_key_;
  std::int64_t version_ = 0;
};

class RedisCaller : public Caller {
 public:
  explicit RedisCaller(const std::string& port)
      : connection_(redisConnect("127.0.0.1", std::stoi(port)), redisFree),
        take_(load("if (redis.call('GET', 'total') or 0) + ARGV[2] > ARGV[3] + 0 then return 0 end "
                   "redis.call('INCRBY', 'total', ARGV[2]) "
                   "return redis.call('HSET', 'grants', ARGV[1], ARGV[2])")),
        give_back_(load("redis.call('DECRBY', 'total', redis.call('HGET', 'grants', ARGV[1])) "
                        "return redis.call('HDEL', 'grants', ARGV[1])")) {}
  void take(const std::string& request_id) override { run(take_, request_id); }
  void give_back(const std::string& request_id) override { run(give_back_, request_id); }

 private:
  std::unique_ptr<redisReply, void (*)(void*)> command(std::vector<const char*> words) {
    void* reply =
        redisCommandArgv(connection_.get(), static_cast<int>(words.size()), words.data(), nullptr);
    require(reply != nullptr, connection_->errstr);
    return {static_cast<redisReply*>(reply), freeReplyObject};
  }
  std::string load(const char* script) { return command({"SCRIPT", "LOAD", script})->str; }
  void run(const std::string& script, const std::string& request_id) {
    const auto reply = command({"EVALSHA", script.c_str(), "0", request_id.c_str(),
                                cat(kSize).c_str(), cat(kCapacity).c_str()});
    require(reply->integer == 1, "the Redis script refused");
  }

  std::unique_ptr<redisContext, void (*)(redisContext*)> connection_;
  std::string take_;
  std::string give_back_;
};

std::unique_ptr<Caller> connect(const std::string& kind, const std::string& address,
                                const std::string& name) {
  if (kind == "empty") {
    return std::make_unique<EmptyCaller>(address);
  }
  if (kind == "etcd") {
    return std::make_unique<EtcdCaller>(address, name);
  }
  if (kind == "redis") {
    return std::make_unique<RedisCaller>(address);
  }
  return std::make_unique<DaemonCaller>(address);
}

struct Times {
  std::vector<double> takes;
  std::vector<double> returns;
};

Times repeat(Caller& caller, const std::string& prefix, int pairs) {
  Times times;
  for (int pair = 0; pair < pairs; ++pair) {
    const std::string request_id = cat(prefix, "-", pair);
    times.takes.push_back(microseconds_of([&] { caller.take(request_id); }));
    times.returns.push_back(microseconds_of([&] { caller.give_back(request_id); }));
  }
  return times;
}

}  // namespace

std::string typical_answer(const std::string& socket) {
  DaemonCaller caller(socket);
  repeat(caller, cat(std::chrono::steady_clock::now().time_since_epoch().count()), 1);
  return caller.answer.SerializeAsString();
}

Figures time_calls(const std::string& kind, const std::string& address, int clients, int pairs) {
  const auto run = std::chrono::steady_clock::now().time_since_epoch().count();
  std::map<std::string, std::unique_ptr<Caller>> callers;
  for (int client = 0; client < clients; ++client) {
    const std::string name = cat(run, "-", client);
    repeat(*(callers[name] = connect(kind, address, name)), name + "-warm", kWarmUpPairs);
  }
  Times all;
  const double elapsed = microseconds_of([&] {
    std::vector<std::future<Times>> threads;
    threads.reserve(callers.size());
    for (const auto& [name, caller] : callers) {
      threads.push_back(std::async(std::launch::async, repeat, std::ref(*caller), name, pairs));
    }
    for (std::future<Times>& thread : threads) {
      const Times times = thread.get();
      all.takes.insert(all.takes.end(), times.takes.begin(), times.takes.end());
      all.returns.insert(all.returns.end(), times.returns.begin(), times.returns.end());
    }
  });
  return {{"acquire_median", percentile(all.takes, 50)},
          {"acquire_p99", percentile(all.takes, 99)},
          {"acquire_longest", std::ranges::max(all.takes)},
          {"release_median", percentile(all.returns, 50)},
          {"release_p99", percentile(all.returns, 99)},
          {"per_second", 2e6 * clients * pairs / elapsed}};
}

}  // namespace gpuadmit::bench

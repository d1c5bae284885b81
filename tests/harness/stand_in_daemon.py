"""A gRPC server on a host's socket that records each call and answers what the test tells it to."""

import collections
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.message_factory import GetMessageClass

from harness.api import methods


class StandInDaemon(grpc.GenericRpcHandler):
    """Each keyword names a method, and gives its response's fields or a function of the request."""

    def __init__(self, host, **answers):
        self.answers = answers
        self.requests = collections.defaultdict(list)
        self._server = grpc.server(ThreadPoolExecutor(32), [self])
        self._server.add_insecure_port(f"unix:{host.socket}")

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()

    def service(self, handler_call_details):
        method = methods()[handler_call_details.method.rpartition("/")[2]]
        response = GetMessageClass(method.output_type)

        def answer(request, _context):
            self.requests[method.name].append(request)
            fields = self.answers.get(method.name, {})
            return response(**(fields(request) if callable(fields) else fields))

        parse = GetMessageClass(method.input_type).FromString
        return grpc.unary_unary_rpc_method_handler(answer, parse, response.SerializeToString)

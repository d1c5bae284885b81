"""Makes one call of the official client for each line of JSON, and prints what came of it."""

import json
import sys

import openai

client = openai.OpenAI(
    base_url=f"http://127.0.0.1:{sys.argv[1]}/v1",
    api_key=sys.argv[2],
    max_retries=0,
    # A proxy that the environment names cannot be reached from the tests' network.
    http_client=openai.DefaultHttpxClient(trust_env=False),
)


def complete(model, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=16, **options
    )


def chat(model, question):
    return complete(model, question).choices[0].message.content


def stream(model, question):
    chunks = complete(model, question, stream=True)
    return [text for chunk in chunks for one in chunk.choices if (text := one.delta.content)]


def embed(model, *texts):
    return [one.embedding for one in client.embeddings.create(model=model, input=texts).data]


def states():
    return {model.id: model.state for model in client.models.list()}


for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        result = globals()[name](*arguments)
    except openai.APIStatusError as error:
        result = {"error": type(error).__name__, "message": error.body["message"]}
    print(json.dumps(result), flush=True)

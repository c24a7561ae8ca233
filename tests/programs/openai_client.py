"""Drives `gpunap serve` with OpenAI's own client.

chatters URL   for chatter.py as the models a and b, which do not fit together
llama URL      for llama-server as the models chat and embed
model FILE     writes a tiny Llama with random weights, which speaks in single letters
"""

import string
import sys
import unittest

import openai

check = unittest.TestCase()


def connect(url, key="secret"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=40, http_client=http)


def chat(client, model, prompt, **options):
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": prompt}], **options)


def pieces(stream):
    return [chunk.choices[0].delta.content for chunk in stream if chunk.choices and chunk.choices[0].delta.content]


def chatters(url):
    client = connect(url)
    check.assertEqual([model.id for model in client.models.list()], ["a", "b"])
    check.assertEqual(client.models.retrieve("b").id, "b")
    for model in "ab":
        check.assertEqual(chat(client, model, "héllo").choices[0].message.content, f"{model} héllo 1")
    for model in "ab":
        check.assertEqual(pieces(chat(client, model, "again", stream=True)), [model, " again", " 2"])
    with check.assertRaises(openai.NotFoundError) as caught:
        chat(client, "c", "")
    check.assertEqual(caught.exception.code, "model_not_found")
    check.assertRaises(openai.AuthenticationError, chat, connect(url, "wrong"), "a", "")
    with check.assertRaises(openai.APIStatusError) as caught:
        chat(client, "a", "x" * (8 << 20))
    check.assertEqual(caught.exception.status_code, 413)
    stream = chat(client, "a", "crash", stream=True)
    check.assertEqual(next(stream).choices[0].delta.content, "a")
    check.assertRaisesRegex(openai.APIError, "failed during the request", next, stream)
    check.assertRaisesRegex(openai.InternalServerError, "failed during the request", chat, client, "b", "crash")
    for model in "ab":
        check.assertEqual(chat(client, model, "anew").choices[0].message.content, f"{model} anew 1")


def llama(url):
    client, options = connect(url), {"temperature": 0, "max_tokens": 12}
    whole = chat(client, "chat", "a b c", **options)
    check.assertEqual(whole.usage.completion_tokens, 12)
    streamed = pieces(chat(client, "chat", "a b c", stream=True, **options))
    check.assertGreater(len(streamed), 1)
    check.assertEqual("".join(streamed).strip(), whole.choices[0].message.content.strip())
    check.assertTrue(client.completions.create(model="chat", prompt="a", **options).choices[0].text)
    vectors = client.embeddings.create(model="embed", input=["a b", "c"]).data
    check.assertEqual([len(vector.embedding) for vector in vectors], [32, 32])
    check.assertRaises(openai.BadRequestError, chat, client, "chat", "a " * 2000)
    # This would never end, and the server has one slot.
    with client.completions.create(model="chat", prompt="a", temperature=0, max_tokens=10**9, stream=True) as endless:
        next(endless)
    check.assertEqual(chat(client, "chat", "a", **options).usage.completion_tokens, 12)
    check.assertEqual([model.meta["n_embd"] for model in client.models.list()], [32, 32])


def model(path):
    import gguf
    import numpy

    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f"▁{letter}" for letter in string.ascii_lowercase]
    count, writer, random = len(tokens + words), gguf.GGUFWriter(path, "llama"), numpy.random.default_rng(0)
    writer.add_context_length(512)
    writer.add_embedding_length(32)
    writer.add_block_count(1)
    writer.add_feed_forward_length(32)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + words)
    writer.add_token_scores([0.0] * count)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(words))
    layers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for name, rows in {"token_embd": count, "output": count, **{f"blk.0.{layer}": 32 for layer in layers}}.items():
        weights = random.normal(0, 0.5, (rows, 32)).astype("float32")
        weights[: len(tokens) if name == "output" else 0] = 0
        writer.add_tensor(f"{name}.weight", weights)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", numpy.ones(32, "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


{"chatters": chatters, "llama": llama, "model": model}[sys.argv[1]](sys.argv[2])

"""Chat with SmolLM2-135M-Instruct through PaddleNLP's unchanged `generate`, and see its speed at each precision.

    python examples/chat.py "Why is the sky blue?" "And at sunset?"    # the same talk at every precision
    python examples/chat.py --precision int8                           # type messages, and end with Ctrl-D

It needs the packages of `benchmarks/real/requirements.txt` and `benchmarks/zoo/requirements.txt`, and loads the
checkpoint as those benchmarks do. The first run downloads 0.3 GB.
"""

import argparse
import contextlib
import io
import sys
import time
import warnings
from pathlib import Path

import paddle

import astjit

PRECISIONS = ["float32", "bfloat16", "int8"]
MOST_TOKENS = 2048  # of the talk so far, beyond which its oldest turns are forgotten


class Printer:
    """A streamer for `generate`, which prints the text as it comes."""

    def __init__(self, tokenizer, file):
        self.tokenizer, self.file = tokenizer, file
        self.tokens, self.times, self.text = [], [], ""

    def put(self, tokens):
        self.times.append(time.perf_counter())
        self.tokens += tokens.numpy().ravel().tolist()
        text = self.tokenizer.decode(self.tokens)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # a token may hold only part of a character
            print(text[len(self.text) :], end="", file=self.file, flush=True)
            self.text = text

    def end(self):
        count, seconds = len(self.times) - 1, self.times[-1] - self.times[0]
        print(f"\n[{count / seconds:.0f} tokens a second]" if count else "", file=self.file)


class Chat:
    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer
        self.start, self.stop = map(tokenizer.token_to_id, ("<|im_start|>", "<|im_end|>"))
        tokenizer.encode_special_tokens = True  # so a message that spells one of those two stays text
        self.system, self.turns = self.turn("system", "You are a helpful assistant."), []

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def turn(self, role, text):
        return [self.start, *self.encode(f"{role}\n{text}")[:MOST_TOKENS], self.stop, *self.encode("\n")]

    def answer(self, message, most_tokens, file=None):
        self.turns.append(self.turn("user", message))
        while len(self.turns) > 1 and sum(map(len, self.turns)) > MOST_TOKENS:
            del self.turns[:2]
        prompt = [token for turn in (self.system, *self.turns) for token in turn]
        ids = paddle.to_tensor([[*prompt, self.start, *self.encode("assistant\n")]])
        self.model.generate(
            ids,
            attention_mask=paddle.ones_like(ids),
            decode_strategy="greedy_search",
            repetition_penalty=1.1,
            max_new_tokens=most_tokens,
            eos_token_id=self.stop,
            streamer=(printer := Printer(self.tokenizer, file)),
        )
        self.turns.append(self.turn("assistant", printer.text))


def load():
    benchmarks = Path(__file__).resolve().parents[1] / "benchmarks"
    sys.path[:0] = [str(benchmarks / "real"), str(benchmarks / "zoo")]
    import corpus
    import language

    warnings.filterwarnings("ignore", r"(?s).*swiglu")  # PaddleNLP calls it by an older name
    tokenizer = corpus.tokenizer(corpus.SMOLLM)
    return language.smollm_generate().model, tokenizer


def typed():
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("messages", nargs="*", metavar="MESSAGE", help="without any, they are read as you type them")
    parser.add_argument("--precision", choices=PRECISIONS, help="by default each in turn, or float32 if you type")
    parser.add_argument("--tokens", type=int, default=128, help="the most in one answer")
    options = parser.parse_args()
    if not 0 < options.tokens < MOST_TOKENS:
        parser.error(f"--tokens must be from 1 to {MOST_TOKENS - 1}")
    try:
        model, tokenizer = load()
    except (ImportError, OSError) as error:
        parser.error(f"{error}; see --help for what it needs")

    by_default = PRECISIONS if options.messages else ["float32"]
    for precision in [options.precision] if options.precision else by_default:
        print(f"\n{precision}: compiling...", flush=True)
        astjit.reset()  # which frees the weights that were packed at the last precision
        astjit.compile(model, freeze=True, precision=precision)
        warming = Chat(model, tokenizer)
        for _ in range(3):  # prompts of three lengths, after which any length is compiled
            warming.answer("Count to ten.", 4, io.StringIO())
        chat = Chat(model, tokenizer)
        for message in options.messages or typed():
            if options.messages:
                print(f"> {message}")
            chat.answer(message, options.tokens)


if __name__ == "__main__":
    main()

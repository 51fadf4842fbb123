import openai
import pytest
import torch

from tercet.model.fetch import fetch_folder
from tests.support.clients import anthropic_client, openai_client
from tests.support.pictures import ONE_TILE, VISION_MODEL, data_url, disc, encoded, load_processor, processed
from tests.support.processes import serve

QUESTION = "What colour is the circle?"


@pytest.fixture(scope="module")
def folder():
    return fetch_folder(VISION_MODEL, weights=True)


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory, folder):
    """A tile takes a second, so an image is one tile unless a request says otherwise."""
    flags = ["--mm-processor-kwargs", '{"do_image_splitting": false}', "--limit-mm-per-prompt", '{"image": 2}']
    with serve(tmp_path_factory.mktemp("smolvlm"), *flags, model=VISION_MODEL) as process:
        yield process.ready()
        assert "Traceback" not in process.log, process.log


@pytest.fixture(scope="module")
def processor(folder):
    return load_processor(folder)


@pytest.fixture(scope="module")
def reference(folder):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def asking(*urls, text=QUESTION):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]


def test_the_greedy_answer_is_transformers(smolvlm, processor, reference):
    image, text = disc("green"), "Describe this image."
    inputs = processed(processor, [image, text], **ONE_TILE)
    length = inputs["input_ids"].shape[1]
    expected = reference.generate(**inputs, max_new_tokens=16, do_sample=False)[0, length:]
    client = openai.OpenAI(base_url=f"{smolvlm.url}/v1", api_key="unused", max_retries=0)
    reply = client.chat.completions.create(
        model=VISION_MODEL, messages=asking(data_url(image), text=text), max_tokens=16, temperature=0
    )
    assert reply.choices[0].message.content == processor.decode(expected, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, len(expected))
    assert (
        smolvlm.post("/tokenize", messages=asking(data_url(image), text=text))["tokens"]
        == inputs["input_ids"][0].tolist()
    )


def test_only_the_same_image_shares_the_cache(smolvlm):
    red, blue, again = (
        smolvlm.chat(asking(data_url(disc(colour))), max_tokens=8, temperature=0, logprobs=True)
        for colour in ("red", "blue", "red")
    )
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (red, blue, again)] == [0, 0, 64]
    assert "red" in red["choices"][0]["message"]["content"].lower()
    assert "blue" in blue["choices"][0]["message"]["content"].lower()
    assert again["choices"] == red["choices"]


def test_responses_and_messages_take_images(smolvlm):
    url, greedy = data_url(disc("red")), {"model": VISION_MODEL, "extra_body": {"temperature": 0}}
    expected = smolvlm.chat(asking(url), max_tokens=8, temperature=0)["choices"][0]["message"]["content"]
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    response = openai_client(smolvlm).responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=8, **greedy
    )
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    message = anthropic_client(smolvlm).messages.create(
        messages=[{"role": "user", "content": blocks}], max_tokens=8, **greedy
    )
    assert response.output_text == message.content[0].text == expected


def test_a_decision_matches_transformers_logits(smolvlm, processor, reference):
    image, criteria = disc("purple"), {"yellow": None, "purple": None}
    questions = {
        "colour": {"type": "choice", "instructions": QUESTION, "criteria": criteria},
        "round": {"type": "noul", "instructions": "Is it round?"},
    }
    reply = smolvlm.post("/v1/systemone", state="A drawing.", images=[data_url(image)], questions=questions)
    text = f"A drawing.\n\nQuestion: {QUESTION}\nA. yellow\nB. purple\nAnswer with the letter only."
    everything = reference(**processed(processor, [image, text], **ONE_TILE)).logits[0, -1].softmax(-1)
    labels = everything[processor.tokenizer.convert_tokens_to_ids(["A", "B"])]
    expected = dict(zip(criteria, (labels / labels.sum()).tolist(), strict=True))
    assert reply["answers"]["colour"]["probabilities"] == pytest.approx(expected, abs=0.01)
    assert reply["diagnostics"]["colour"]["label_mass"] == pytest.approx(labels.sum().item(), rel=0.1, abs=0)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": asking(data_url(b"not a picture"))}, "not a PNG, JPEG, WebP, GIF"),
        ({"messages": asking(*[data_url(disc("red"))] * 3)}, "--limit-mm-per-prompt"),
        ({"mm_processor_kwargs": {"num_crops": 2}}, "num_crops"),
        ({"truncate_prompt_tokens": 30}, "cut into an image"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:,"}}]}]}, "video"),
    ],
    ids=["bytes", "count", "key", "truncation", "video"],
)
def test_refusals(smolvlm, body, words):
    response = smolvlm.http.post("/v1/chat/completions", json={"messages": asking(data_url(disc("red")))} | body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_urls_are_not_fetched_by_default(smolvlm):
    response = smolvlm.http.post("/v1/chat/completions", json={"messages": asking(f"{smolvlm.url}/health")})
    assert response.status_code == 400
    assert "--allowed-media-domains" in response.text


def test_a_text_model_refuses_images(server):
    response = server.http.post("/v1/chat/completions", json={"messages": asking(data_url(disc("red")))})
    assert response.status_code == 400
    assert "images" in response.json()["error"]["message"]


def test_a_gif_is_the_picture_that_it_shows(smolvlm):
    png, gif = (asking(data_url(encoded(disc("green"), kind))) for kind in ("PNG", "GIF"))
    replies = [smolvlm.chat(messages, max_tokens=3, temperature=0, logprobs=True)["choices"] for messages in (png, gif)]
    assert replies[0] == replies[1]


def test_low_detail_costs_one_tile(smolvlm):
    def count(detail, **options):
        content = [{"type": "image_url", "image_url": {"url": data_url(disc("red")), "detail": detail}}]
        return smolvlm.post("/tokenize", messages=[{"role": "user", "content": content}], **options)["count"]

    splitting = {"mm_processor_kwargs": {"do_image_splitting": True}}
    assert count("auto") == count("low", **splitting) < count("high", **splitting)

"""Images, videos and recordings, in chat and in decisions."""

import base64
import contextlib

import pytest
from playwright.sync_api import expect

from tests.support.browser import sideways_overflow
from tests.support.media_families import FAMILIES, add_decision_labels
from tests.support.pictures import GREY_HEIC, disc, encoded, noise
from tests.support.playground import (
    DESKTOP,
    ODD_NAME,
    PHONE,
    amend_chats,
    answer,
    attach,
    bodies_sent,
    button,
    content,
    hand_over,
    part,
    say,
    upload,
)
from tests.support.processes import Tercet
from tests.support.recordings import audio_file, media_url, moving_square, tone, video_file

RED = upload("red.png", encoded(disc("red")), "image/png")
BLUE = upload("blue.png", encoded(disc("blue")), "image/png")
HEIC = upload("grey.HEIC", base64.b64decode(GREY_HEIC))
TONE = upload("tone.wav", audio_file(tone(1), codec="pcm_s16le"), "audio/wav")
CLIP = upload("clip.webm", video_file(moving_square(20), container="webm", codec="libvpx"), "video/webm")
DAMAGED = upload("damaged.png", RED["buffer"][:200], "image/png")
LARGE = upload("large.bmp", encoded(noise(1200, 1000), "BMP"), "image/bmp")  # two do not fit one body
SETTINGS = {"max_tokens": 6, "seed": 1}


@pytest.fixture(scope="module")
def media_front(tmp_path_factory, render, quick_worker):
    """Each model takes images, except "quick". "hears" takes audio too, and "watches" video."""
    logs, renders, workers = tmp_path_factory.mktemp("media"), [render], [quick_worker]
    with contextlib.ExitStack() as stack:
        for name, family in (("hears", "gemma4"), ("watches", "qwen3_vl")):
            FAMILIES[family](folder := tmp_path_factory.mktemp(name))
            add_decision_labels(folder)
            model = folder, "--served-model-name", name
            workers.append(stack.enter_context(Tercet(logs, "worker", *model, "--num-threads", 1)))
            limit = "--limit-mm-per-prompt", '{"image": 3}'
            renders.append(stack.enter_context(Tercet(logs, "render", *model, *limit)))
        render_list, worker_list = (",".join(one.ready().address for one in group) for group in (renders, workers))
        flags = "--render", render_list, "--workers", worker_list, "--worker-timeout", 200
        with Tercet(logs, "gateway", *flags) as process:
            yield process.healthy()
            assert "Traceback" not in process.log, process.log


@pytest.fixture
def open_on(new_tab, media_front):
    def open_page(model, screen=DESKTOP):
        page = new_tab((media_front.url, f"blob:{media_front.url}"), screen)
        page.goto(media_front.url)
        choose(page, model)
        expect(button(page, "Attach")).to_be_visible()
        return page

    return open_page


def choose(page, model):
    page.locator("#model").select_option(model)


def unsent(page):
    return part(page.locator(".tray:visible"), "fileName")


def refusal(page):
    return part(page.locator(".tray:visible"), "refusal")


def question(text, **files):
    parts = [{"type": kind, kind: {"url": media_url(file["buffer"])}} for kind, file in files.items()]
    return {"role": "user", "content": parts + ([{"type": "text", "text": text}] if text else [])}


def decided(page):
    button(page, "Decide").click()
    expect(page.locator(".likeliest")).to_have_count(3)


def test_attachments_are_shown_sent_and_sent_again(open_on, media_front):
    page = open_on("hears")
    sent = bodies_sent(page)
    attach(page, BLUE, RED, TONE)
    button(page, "Remove blue.png").click()
    expect(button(page, "Attach")).to_be_focused()
    expect(page.get_by_role("img", name="red.png")).to_have_js_property("naturalWidth", 320)

    first = say(page, "What is it?", **SETTINGS)
    messages = [question("What is it?", image_url=RED, audio_url=TONE)]
    assert answer(first) == content(media_front.chat(messages, model="hears", **SETTINGS))
    expect(unsent(page)).to_have_count(0)
    expect(first.get_by_role("img")).to_have_js_property("naturalWidth", 320)
    expect(first.locator("audio")).to_have_js_property("duration", 1)
    expect(first.get_by_role("button")).to_have_count(0)

    button(page, "New chat").click()
    button(page, "Undo").click()
    attach(page, HEIC)
    expect(part(page.locator(".tray:visible"), "size")).to_contain_text("no preview")
    second = say(page, "")
    expect(part(second, "fileName")).to_have_text("grey.HEIC")
    answer(second)
    messages += [{"role": "assistant", "content": answer(page.locator(".turn").first)}, question("", image_url=HEIC)]
    assert sent()[-1]["messages"] == messages
    expect(page.locator(".turn")).to_have_count(2)


def test_files_are_pasted_and_dropped_into_the_view_that_shows(open_on):
    page = open_on("watches")
    sent, box = bodies_sent(page), page.get_by_label("Message")
    assert hand_over(box, "paste", RED)
    assert not hand_over(box, "paste", BLUE, texts={"text/plain": "A cell", "text/html": "<td>A cell</td>"})
    assert hand_over(page.locator("h1"), "drop", CLIP)
    expect(page.locator("video")).to_have_js_property("videoWidth", 96)
    expect(page.locator(".dropping")).to_have_count(0)

    page.get_by_role("link", name="Decisions").click()
    expect(page.locator("#state")).to_be_visible()
    hand_over(page.locator("#state"), "drop", BLUE)
    expect(unsent(page)).to_have_text(["blue.png"])
    page.get_by_role("link", name="Chat").click()
    answer(turn := say(page, "Look", **SETTINGS))
    expect(part(turn, "fileName")).to_have_text(["red.png", "clip.webm"])
    assert sent()[-1]["messages"] == [question("Look", image_url=RED, video_url=CLIP)]


def test_a_file_that_cannot_be_sent_is_refused_unread(open_on, tmp_path):
    page = open_on("hears")
    page.evaluate("() => { FileReader.prototype.readAsDataURL = () => window.reads = (window.reads ?? 0) + 1; }")
    offered = page.locator("#composer [type=file]").get_attribute("accept").split(",")
    assert [one for one in offered if one.endswith("/*")] == ["image/*", "audio/*"]
    attach(page, CLIP, upload("empty.png", b"", "image/png"), upload("notes.txt", b"Hello", "text/plain"))
    assert refusal(page).inner_text().splitlines() == [
        "“clip.webm” cannot be attached, since hears takes no videos.",
        "“empty.png” is empty.",
        "“notes.txt” is not an image or a recording.",
    ]
    for name, mebibytes in (("huge.wav", 48), ("half.wav", 25)):
        with (tmp_path / name).open("wb") as file:
            file.truncate(mebibytes << 20)
    attach(page, tmp_path / "huge.wav")
    expect(refusal(page)).to_contain_text("“huge.wav” is too large, at 48.0 MiB.")

    choose(page, "quick")
    expect(button(page, "Attach")).to_be_hidden()
    hand_over(page.get_by_label("Message"), "paste", RED)
    expect(refusal(page)).to_have_text("“red.png” cannot be attached, since quick takes only text.")
    assert page.evaluate("window.reads") is None

    choose(page, "hears")
    attach(page, tmp_path / "half.wav", tmp_path / "half.wav")
    expect(refusal(page)).to_contain_text("“half.wav” does not fit beside the other attachments.")
    assert page.evaluate("window.reads") == 1


def test_a_message_waits_for_its_file_to_be_read_and_is_sent_once(open_on):
    page = open_on("hears")
    sent = bodies_sent(page)
    page.evaluate(
        """() => {
            const real = FileReader.prototype.readAsDataURL;
            FileReader.prototype.readAsDataURL = function (file) { window.read = () => real.call(this, file); };
        }"""
    )
    attach(page, RED)
    turn = say(page, "Soon", **SETTINGS)
    page.keyboard.press("Enter")
    assert sent() == []
    page.evaluate("read()")
    answer(turn)
    assert [body["messages"] for body in sent()] == [[question("Soon", image_url=RED)]]


def test_a_damaged_file_is_named_and_the_message_is_kept(open_on):
    page = open_on("hears")
    sent = bodies_sent(page)
    attach(page, RED)
    answer(say(page, "One", **SETTINGS))
    attach(page, RED | {"name": "red again.png"}, DAMAGED)
    say(page, "Two")
    expect(page.locator("#chat-error")).to_have_text("“damaged.png” is damaged or cut off.")
    expect(page.get_by_label("Message")).to_have_value("Two")
    expect(unsent(page)).to_have_text(["red again.png", "damaged.png"])
    button(page, "Remove damaged.png").click()
    expect(page.locator("#chat-error")).to_be_empty()
    button(page, "Send").click()
    answer(page.locator(".turn").nth(1))
    assert sent()[-1]["messages"][::2] == [question("One", image_url=RED), question("Two", image_url=RED)]


@pytest.mark.parametrize(
    ("files", "words"),
    [([LARGE], "too large for the server, which has room for about 6.0 MiB"), ([RED, BLUE], "4 images, and the most")],
    ids=["bytes", "count"],
)
def test_a_chat_with_too_much_media_offers_a_way_on(open_on, files, words):
    page = open_on("hears")
    attach(page, *files)
    answer(say(page, "One", **SETTINGS))
    attach(page, *files)
    say(page, "Two")
    expect(page.locator("#chat-error")).to_contain_text(words)
    expect(unsent(page)).to_have_count(len(files))
    button(page, "Leave out the oldest, and send").click()
    expect(part(second := page.locator(".turn").nth(1), "count")).to_be_visible()
    expect(part(second, "prompt")).to_have_text("Two")
    expect(second.get_by_role("img")).to_have_count(len(files))


def test_a_model_that_lacks_a_kind_is_sent_nothing_until_the_user_chooses(open_on):
    page = open_on("hears")
    sent, error = bodies_sent(page), page.locator("#chat-error")
    for file in (TONE, RED):
        attach(page, file)
        answer(say(page, "Before", **SETTINGS))
    attach(page, TONE | {"name": "new.wav"})
    choose(page, "watches")
    expect(refusal(page)).to_contain_text("watches takes no recordings, so it cannot be sent “new.wav”.")
    expect(error).to_contain_text("watches takes no recordings, so it cannot be sent “tone.wav”.")
    say(page, "After")
    button(page, "Remove new.wav").click()
    button(page, "Send").click()
    expect(error).to_contain_text("“tone.wav”")
    assert len(sent()) == 2

    button(page, "Leave them out").click()
    expect(part(page, "leftOut").first).to_be_visible()
    page.keyboard.press("Enter")
    answer(page.locator(".turn").nth(2))
    assert sent()[-1]["messages"][::2] == [question("Before", image_url=RED), {"role": "user", "content": "After"}]


@pytest.mark.parametrize(("model", "field", "file"), [("hears", "audio", TONE), ("watches", "videos", CLIP)])
def test_a_decision_is_about_its_attachments(open_on, media_front, model, field, file):
    page = open_on(model)
    sent, error = bodies_sent(page), page.locator("#decision-error")
    page.get_by_role("link", name="Decisions").click()
    page.locator("#state").clear()
    attach(page, file, RED, DAMAGED)
    button(page, "Decide").click()
    expect(error).to_have_text("“damaged.png” is damaged or cut off.")
    button(page, "Remove damaged.png").click()
    decided(page)
    body = sent()[-1]
    assert (body["images"], body[field]) == ([media_url(RED["buffer"])], [media_url(file["buffer"])])
    shares = media_front.post("/v1/systemone", **body)["answers"]["1"]["probabilities"].values()
    drawn = part(page.locator(".question").first, "figure").all_text_contents()
    assert [float(figure[:-1]) / 100 for figure in drawn] == pytest.approx(list(shares), abs=0.01)

    button(page, "Remove red.png").click()
    expect(page.locator(".likeliest")).to_have_count(0)
    page.locator("#state").fill("1" * 2100)
    button(page, "Decide").click()
    expect(error).to_contain_text("With the attachments, this is too long for the model.")
    choose(page, "quick")
    button(page, "Decide").click()
    expect(refusal(page)).to_contain_text(f"so it cannot be sent “{file['name']}”")
    assert len(sent()) == 3


def test_a_reload_keeps_the_text_and_names_the_files_that_it_lost(open_on):
    page = open_on("hears")
    attach(page, LARGE, TONE)
    page.get_by_label("Message").fill("A draft")
    page.get_by_role("link", name="Decisions").click()
    page.locator("#state").fill("A text")
    attach(page, RED)
    assert page.evaluate("JSON.stringify(sessionStorage).length") < 2000
    page.reload()
    lost = part(page.locator(".tray:visible"), "lost")
    expect(lost).to_contain_text("The reload did not keep “red.png”.")
    expect(page.locator("#state")).to_have_value("A text")
    page.get_by_role("link", name="Chat").click()
    expect(lost).to_contain_text("“large.bmp” and “tone.wav”")
    expect(page.get_by_label("Message")).to_have_value("A draft")
    expect(page.locator("#model")).to_have_value("hears")
    answer(say(page, "Without", **SETTINGS))
    page.reload()
    expect(page.locator("#model")).to_have_value("hears")
    expect(part(page.locator("#composer"), "lost")).to_be_empty()


def test_forgetting_the_key_forgets_the_attachments(open_on):
    page = open_on("hears")
    page.evaluate("sessionStorage.setItem('tercet-key:/', 'any')")
    page.reload()
    attach(page, RED)
    page.get_by_role("link", name="Decisions").click()
    expect(page.locator("#state")).to_be_visible()
    attach(page, TONE)
    expect(page.locator(".attachment")).to_have_count(2)
    button(page, "Forget key").click()
    expect(page.locator(".attachment")).to_have_count(0)
    assert page.evaluate("sessionStorage.length") == 0


def test_a_name_stays_text_and_nothing_overflows_a_phone(open_on):
    page = open_on("hears", PHONE | {"viewport": {"width": 320, "height": 640}})
    files = RED | {"name": f"{ODD_NAME}.png"}, TONE, BLUE, CLIP | {"name": f"{ODD_NAME}.webm"}
    amend_chats(page, **SETTINGS)
    attach(page, *files)
    answer(turn := say(page, "Hello"))
    expect(part(turn, "fileName").first).to_have_text(f"{ODD_NAME}.png")
    for view, send in (("Chat", "Send"), ("Decisions", "Decide")):
        page.get_by_role("link", name=view).click()
        expect(button(page, send)).to_be_visible()
        attach(page, *files)
        expect(unsent(page).first).to_have_text(f"{ODD_NAME}.png")
        expect(refusal(page)).to_contain_text(f"{ODD_NAME}.webm")
        expect(button(page, send)).to_be_in_viewport(ratio=1)
        assert sideways_overflow(page) == []
    expect(page.locator("[onerror]")).to_have_count(0)

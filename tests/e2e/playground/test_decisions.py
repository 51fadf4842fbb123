"""The decisions form."""

import pytest
from playwright.sync_api import expect

from tests.support.playground import DESKTOP, PHONE, bodies_sent, button, double_click, engine, held, opened, part
from tests.support.processes import eventually


def on_decisions(page):
    page.get_by_role("link", name="Decisions").click()
    return page.locator(".question")


def decided(page):
    button(page, "Decide").click()
    expect(page.locator(".likeliest")).to_have_count(page.locator(".question").count())


def wordings(page):
    return part(page, "wording").evaluate_all("(all) => all.map((one) => one.value)")


def test_the_bars_are_the_apis_probabilities(page, front):
    page.get_by_role("link", name="Decisions").click()
    page.get_by_label("Text", exact=True).fill("It broke.")
    for _ in range(2):
        button(page, "Remove question 1").click()
    questions = {
        "1": {"type": "score", "instructions": "How bad?", "criteria": ["fine", "poor", "dire"]},
        "2": {"type": "noul", "instructions": "Is it spam?"},
        "3": {"type": "choice", "instructions": "About?", "criteria": dict.fromkeys(["price", "quality", "speed"])},
    }
    cards = page.locator(".question")
    for index, question in enumerate(questions.values()):
        if index:
            button(page, "Add a question").click()
        part(cards.last, "wording").fill(question["instructions"])
        cards.last.get_by_label("Kind").select_option(question["type"])
        if "criteria" in question:
            part(cards.last, "options").fill("\n".join(question["criteria"]) + "\n")
    button(page, "Decide").click()
    expect(page.locator(".likeliest")).to_have_count(3)

    answers = front.post("/v1/systemone", state="It broke.", questions=questions)["answers"]
    for card, (number, question) in zip(cards.all(), questions.items(), strict=True):
        names, shares = list(question.get("criteria", ["yes", "no"])), list(answers[number]["probabilities"].values())
        expect(part(card, "name")).to_have_text(names)
        expect(part(card, "figure")).to_have_text([f"{share:.1%}" for share in shares])
        expect(part(card.locator(".likeliest"), "name")).to_have_text(names[shares.index(max(shares))])
        drawn = part(card, "bar").evaluate_all(
            "(all) => all.map((bar) => bar.firstChild.offsetWidth / bar.offsetWidth)"
        )
        assert drawn == pytest.approx(shares, abs=0.005)

    part(cards.last, "options").fill("same\nsame")
    expect(page.locator(".likeliest")).to_have_count(0)
    assert part(cards.last, "options").evaluate("(one) => one.validationMessage") == "Two of these lines are the same."
    part(cards.last, "options").clear()
    button(page, "Decide").click()
    expect(page.locator("#decision-error")).to_contain_text("Question 3 needs 1 to 26 options")


def test_options_keep_their_order_and_scores_are_in_the_users_levels(page, front):
    choice, _, score = on_decisions(page).all()
    sent, options = bodies_sent(page), ["404", "500", "other", "200"]
    part(choice, "options").fill("\n".join(options))
    for levels in (["1", "2", "3", "4", "5"], ["-1", "0,5", "10"], ["mild", "bad", "dire"]):
        part(score, "options").fill("\n".join(levels))
        decided(page)
        body = sent()[-1]
        assert list(body["questions"]["1"]["criteria"]) == options
        reply = front.post("/v1/systemone", **body)
        first, _, third = reply["answers"].values()
        expect(part(choice.locator(".likeliest"), "name")).to_have_text(first["choice"])
        if levels[0] == "mild":
            said = f"Score: nearest to “{levels[round(third['score'])]}”, on average"
        else:
            shares = zip(levels, third["probabilities"].values(), strict=True)
            mean = sum(float(level.replace(",", ".")) * share for level, share in shares)
            said = f"Score {mean:.2f}, from {levels[0]} to {levels[-1]}"
        expect(part(score, "verdict")).to_have_text(said)

    # A random model has no wish to answer with a label.
    mass = reply["diagnostics"]["1"]["label_mass"]
    expect(part(choice, "doubt")).to_contain_text(f"say something else. These answers together had {mass:.1%}")
    expect(page.get_by_text("Confidence")).to_have_count(0)


def test_a_double_click_removes_or_adds_one_question_and_removal_can_be_undone(page):
    on_decisions(page)
    before = wordings(page)
    double_click(button(page, "Remove question 1"))
    assert wordings(page) == before[1:]
    button(page, "Remove question 2").click()
    double_click(button(page, "Undo"))
    assert wordings(page) == before[1:]
    button(page, "Undo").click()
    double_click(button(page, "Add a question"))
    assert wordings(page) == [*before, ""]
    expect(button(page, "Undo")).to_be_hidden()

    page.get_by_label("Text", exact=True).fill("Mine")
    page.reload()
    expect(page.get_by_label("Text", exact=True)).to_have_value("Mine")
    assert wordings(page) == [*before, ""]


def test_a_double_tap_removes_one_question(page):
    """The events are Safari's, whose second tap is a first click."""
    cards = on_decisions(page)
    page.evaluate(
        """() => [0, 1].forEach(() => {
            const remove = document.querySelector(".remove");
            remove.dispatchEvent(new PointerEvent("pointerdown", {bubbles: true, pointerType: "touch"}));
            remove.dispatchEvent(new MouseEvent("click", {bubbles: true, detail: 1}));
        })"""
    )
    assert cards.count() == 2


def test_an_edit_cancels_the_running_decision_and_says_so(page, front, quick_worker):
    on_decisions(page)
    status, text = page.locator("#decision-figures"), page.get_by_label("Text", exact=True)
    with held(engine(quick_worker)):
        button(page, "Decide").click()
        eventually(lambda: front.server_load() == 1)
        text.press_sequentially("Edited. ")
        expect(status).to_have_text("Cancelled, since you made a change. Press Decide again.")
        eventually(lambda: front.server_load() == 0)

        button(page, "Decide").click()
        expect(status).to_have_text("Waiting for a worker…")
        button(page, "Cancel").click()
        eventually(lambda: front.server_load() == 0)
    decided(page)

    text.fill("1" * 8200)
    button(page, "Decide").click()
    expect(error := page.locator("#decision-error")).to_contain_text("The text and question 1 are longer than the 8191")
    text.fill("Short")
    expect(error).to_be_empty()


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_new_question_and_its_answer_are_scrolled_into_view(new_tab, front, screen):
    page = opened(new_tab(front.url, screen), front.url)
    added = on_decisions(page).last
    button(page, "Add a question").click()
    expect(part(added, "wording")).to_be_focused()
    expect(added.locator("fieldset")).to_be_in_viewport(ratio=0.99)
    box = part(added, "options").bounding_box()
    assert box["y"] + box["height"] <= page.locator(".actions").bounding_box()["y"]

    part(added, "wording").fill("Which?")
    part(added, "options").fill("this\nthat")
    decided(page)
    expect(part(added, "result")).to_be_in_viewport(ratio=0.99)

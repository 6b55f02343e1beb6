"""Teaching through the page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from rtiod.data.synthetic.drive import WIDTH
from rtiod_runtime.utils.images import read_image_size
from support import DATA, needs_data
from web_support import start_web_server


def to_screen(page, x, y):
    stage = page.locator(".stage").bounding_box()
    return stage["x"] + x * stage["width"] / WIDTH, stage["y"] + y * stage["width"] / WIDTH


def drag_box(page, xyxy):
    page.mouse.move(*to_screen(page, *xyxy[:2]))
    page.mouse.down()
    page.mouse.move(*to_screen(page, *xyxy[2:]), steps=3)
    page.mouse.up()


def wait_for_card(page, title, expected_outcome):
    card = page.locator(".job", has_text=title).first
    expect(card.locator(".badge")).not_to_have_text(re.compile("waiting|running"), timeout=240_000)
    assert card.locator(".badge").inner_text() == expected_outcome, card.inner_text()
    return card


def test_teach_by_mouse_completes_guide_and_undoes_by_keyboard(open_page, model, scene):
    with start_web_server(model, scene.video) as client, open_page(client) as page:
        client.put("guide", json={"steps": [{"title": "Your turn", "completed_by": "teach"}]})
        detections = page.get_by_role("list", name="Detections")
        expect(detections).to_contain_text("stop")
        expect(page.locator("#guide .current")).to_be_visible()
        drag_box(page, scene.xyxy)
        expect(page.get_by_label("Class name")).to_be_focused()
        expect(page.locator(".examples img").nth(2)).to_be_visible()
        page.keyboard.type("flood")
        page.keyboard.press("Enter")
        card = wait_for_card(page, "Teach flood", "accepted")
        expect(card).to_be_focused()
        expect(page.locator(".label", has_text="flood")).to_be_visible()
        expect(page.locator("#guide .completed")).to_be_visible()

        page.get_by_role("searchbox").focus()
        page.keyboard.press("Control+z")
        page.keyboard.press("Enter")
        expect(detections).not_to_contain_text("flood")
        expect(page.locator(".job").last.locator(".badge")).to_have_text("undone")


def test_editor_with_late_tracker_response_keeps_newer_selection(open_page, model, scene):
    with start_web_server(model, scene.video) as client, open_page(client) as page:
        delayed_routes = []
        page.route("**/track", lambda route: delayed_routes.append(route))
        expect(page.get_by_role("button", name="Name…").first).to_be_visible()
        with page.expect_request("**/track"):
            page.get_by_role("list", name="Detections").get_by_role("button", name="stop").click()
        page.get_by_role("button", name="Name…").first.click()
        page.keyboard.type("flo")
        with page.expect_response("**/track"):
            delayed_routes[0].continue_()
        page.unroute("**/track")
        page.keyboard.type("od")
        expect(page.locator("#editor h2")).to_have_text("Name these objects")
        expect(page.get_by_label("Class name")).to_have_value("flood")
        page.keyboard.press("Escape")

        page.get_by_role("button", name="Draw a box").press("Enter")
        start = page.locator(".selection").bounding_box()
        for key in ("ArrowLeft", "Shift+ArrowDown"):
            page.keyboard.press(key)
        moved = page.locator(".selection").bounding_box()
        assert (moved["x"] < start["x"], moved["height"] > start["height"]) == (True, True)
        page.keyboard.press("Enter")
        page.get_by_label("Class name").press_sequentially("limit 5")
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Class name")).to_have_value("speed limit 50")


def test_tray_and_false_positive_by_touch_show_feedback_on_screen(open_page, model, scene):
    with start_web_server(model, scene.video) as client, open_page(client, is_phone=True) as page:
        page.get_by_role("button", name="Name…").first.tap()
        page.get_by_label("Class name").fill("flood")
        page.get_by_role("button", name="Teach", exact=True).tap()
        page.locator("footer").scroll_into_view_if_needed()
        expect(wait_for_card(page, "Teach flood", "accepted").get_by_role("button", name="Undo")).to_be_in_viewport()
        page.locator("h1").scroll_into_view_if_needed()
        expect(page.locator(".label", has_text="flood")).to_be_visible()

        page.touchscreen.tap(*to_screen(page, *(scene.xyxy[:2] + scene.xyxy[2:]) / 2))
        page.get_by_role("button", name="Mark as wrong").tap()
        wait_for_card(page, "false flood", "accepted")
        expect(page.locator(".label", has_text="flood")).to_have_count(0)
        expect(page.locator(".label", has_text="stop")).to_be_visible()

        page.get_by_role("button", name="Pause").tap()
        session = page.context.new_cdp_session(page)  # Playwright's own API has no touch drag
        for phase, points in (("Start", [(100, 100)]), ("Move", [(200, 200)]), ("Move", [(300, 260)]), ("End", [])):
            touch_points = [dict(zip("xy", to_screen(page, *point), strict=True)) for point in points]
            session.send("Input.dispatchTouchEvent", {"type": f"touch{phase}", "touchPoints": touch_points})
        expect(page.get_by_label("Class name")).to_be_in_viewport()
        assert page.locator(".selection").bounding_box()["width"] == pytest.approx(200 * 368 / WIDTH, abs=3)


def test_image_batch_survives_invalid_file_second_drop_and_selection(open_page, model, scene, tmp_path):
    (invalid_file := tmp_path / "notes.png").write_text("not an image")
    with start_web_server(model) as client, open_page(client) as page:
        expect(page.get_by_role("button", name="Teach from images")).to_be_visible()
        page.locator("#image-files").set_input_files([scene.image, invalid_file, scene.image])
        expect(page.locator("#alerts")).to_contain_text("notes.png cannot be read")
        expect(page.locator(".examples img")).to_have_count(2)
        page.locator("#image-files").set_input_files(scene.image)
        expect(page.locator(".examples img")).to_have_count(3)
        expect(page.get_by_role("button", name="Draw a box")).to_be_enabled()
        with page.expect_response("**/track"):
            drag_box(page, (30, 30, WIDTH - 30, WIDTH - 200))
        expect(page.locator("#editor")).to_contain_text("If an image shows")
        expect(page.locator(".examples img")).to_have_count(3)

        page.get_by_label("Example 1").uncheck()
        page.locator("#editor").get_by_role("button", name="flood", exact=True).click()
        page.keyboard.press("Enter")
        wait_for_card(page, "Teach flood", "accepted")


@needs_data
def test_click_on_undetected_object_teaches_it_and_false_alarm_removes_it(open_page, model):
    with start_web_server(model) as client, open_page(client) as page:
        expect(page.get_by_role("button", name="Teach from images")).to_be_visible()
        page.locator("#image-files").set_input_files(DATA / "objects/cones/images/train0004.jpg")
        expect(page.get_by_role("button", name="Draw a box")).to_be_enabled()
        stage = page.locator(".stage").bounding_box()
        scale = stage["width"] / read_image_size(DATA / "objects/cones/images/train0004.jpg")[0]
        page.mouse.click(stage["x"] + 176 * scale, stage["y"] + 340 * scale)
        selection = page.locator(".selection").bounding_box()
        assert (selection["width"] / scale, selection["height"] / scale) == pytest.approx((98, 134), rel=0.25)
        page.get_by_label("Class name").fill("cone")
        page.keyboard.press("Enter")
        wait_for_card(page, "Teach cone", "accepted")

        page.get_by_role("list", name="Detections").get_by_role("button", name="cone").first.click()
        page.get_by_role("button", name="Mark as wrong").click()
        wait_for_card(page, "false cone", "accepted")
        expect(page.locator(".label", has_text="cone")).to_have_count(0)

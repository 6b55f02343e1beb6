"""The fleet panel, in Chromium, with a real broker and a second vehicle."""

import shutil

from playwright.sync_api import expect

from fleet_support import FLEET_KEY, FleetBroker
from rtiod.continual.fleet_replica import open_replica
from rtiod_runtime.fleet.service import FleetService
from rtiod_runtime.model_store.directory import ModelDirectory
from support import run_rtiod, wait_until
from web_support import get_class_names, start_web_server


def test_fleet_panel_lists_vehicles_and_retracts_conflicting_change(open_page, model, tmp_path, monkeypatch):
    monkeypatch.setenv("RTIOD_FLEET_KEY", FLEET_KEY)
    other_model = shutil.copytree(model, tmp_path / "other")
    for vehicle_id, path, name in (("van-1", model, "halt"), ("van-2", other_model, "alto")):
        monkeypatch.setenv("RTIOD_VEHICLE_ID", vehicle_id)
        run_rtiod("classes", "rename", "stop", name, "--model", path)
    with FleetBroker().run() as broker:
        service = FleetService(open_replica(ModelDirectory(model)), broker.url, "van-1", watch_vehicles=True)
        run_rtiod("sync", "--fleet", broker.url, "--model", other_model)
        with start_web_server(model, fleet=service, vehicle_id="van-1") as client, open_page(client) as page:
            vehicles = page.get_by_role("list", name="Vehicles").get_by_role("listitem")
            expect(vehicles).to_contain_text(["van-1this vehicleup to date", "van-2offlinebehind"])
            conflict = page.locator(".conflict")
            expect(conflict).to_contain_text("halt")
            conflict.get_by_role("button", name="from van-2").click()
            page.locator("dialog").get_by_role("button", name="Retract").click()
            expect(conflict).to_be_hidden()
            assert "halt" in get_class_names(client)
            wait_until(lambda: client.get("fleet").json()["change_count"] == 3)
        run_rtiod("sync", "--fleet", broker.url, "--model", other_model)
    assert "halt" in ModelDirectory(other_model).read_version().manifest.class_names

//! The report's page, in a real browser.

use std::{fs, process::Command};

use serde_json::Value;

use crate::{
    common::{busway_with, printed},
    report::{kernel, trace_file},
    report_idle::{Host, MAIN},
};

const NAME: &str = "</script><img src=x onerror=document.body.remove()>";

/// Points at the first kernel, zooms in, and writes what it saw into the page.
const USER: &str = r#"<script>
const canvas = document.querySelector("canvas"), box = canvas.getBoundingClientRect();
const end = () => document.querySelector(".axis").lastChild.textContent, before = end();
const painted = canvas.getContext("2d").getImageData(5, 75, 1, 1).data[3];
canvas.dispatchEvent(new PointerEvent("pointermove", {clientX: box.left + 5}));
canvas.dispatchEvent(new KeyboardEvent("keydown", {key: "+"}));
document.title = [before, end(), painted, document.images.length].join("|");
</script>"#;

/// Chooses the typical step and the first finding, and writes what it saw into the page.
const READER: &str = r#"<script>addEventListener("load", () => {
const one = (selector) => document.querySelector(selector), row = one(".chosen"), was = row.hidden;
const width = (selector) => one(selector).getBoundingClientRect().width;
one("[data-view]").click();
one(".finding button").click();
const canvas = row.lastChild, ink = (share) => canvas.getContext("2d").getImageData(canvas.width * share, 99, 1, 1).data[3];
const idle = Math.round(10 * width(".split .part3") / width(".split"));
document.title = [one("[data-view]").textContent, was, row.hidden, ink(0.1), ink(0.6), idle,
  one(".flames .users:last-child").title, document.images.length].join("|");
});</script>"#;

/// The page on a trace, after a browser has run `script` in it.
fn browsed(events: impl IntoIterator<Item = Value>, script: &str) -> String {
    let (trace, folder) = (trace_file(events), tempfile::tempdir().unwrap());
    let page = printed(busway_with("report --format html").arg(trace.path()).output().unwrap());
    fs::write(folder.path().join("page.html"), page + script).unwrap();
    let browser = Command::new("chromium")
        .args([
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            "--timeout=30000",
            "--dump-dom",
        ])
        .arg(format!("--user-data-dir={}/profile", folder.path().display()))
        .arg(format!("file://{}/page.html", folder.path().display()))
        .output();
    printed(browser.unwrap())
}

#[test]
fn a_step_and_a_finding_can_be_chosen_and_idle_time_has_its_stacks() {
    test_support::needs_tool("chromium", &["--version"]);
    let host = Host::looping(|host| {
        host.kernel("gemm", 3_000);
        host.spend(&[MAIN, "a.py(1): <img src=x>"], 6_984);
    });
    let page = browsed(host.events, READER);
    let seen =
        "One typical step (10.0 ms)|true|false|0|255|7|a.py(1): &lt;img src=x&gt;: 62.9 ms|0";
    assert!(page.contains(seen) && page.contains("By source line"), "{}", &page[..600]);
}

#[test]
fn the_timeline_draws_and_zooms_and_names_stay_text() {
    test_support::needs_tool("chromium", &["--version"]);
    let page = browsed([kernel(NAME, 0, 500), kernel("k", 700, 100)], USER);
    assert!(page.contains("<title>800 µs|600 µs|255|0</title>"), "{page}");
    assert!(page.contains("remove()&gt;: 500 µs, at 0 ns</output>"), "{page}");
}

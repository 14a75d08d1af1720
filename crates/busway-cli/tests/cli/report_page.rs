//! The report's page, in a real browser.

use std::{fs, process::Command};

use crate::{
    common::{busway_with, printed},
    report::{kernel, trace_file},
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

#[test]
fn the_timeline_draws_and_zooms_and_names_stay_text() {
    test_support::needs_tool("chromium", &["--version"]);
    let (trace, folder) =
        (trace_file([kernel(NAME, 0, 500), kernel("k", 700, 100)]), tempfile::tempdir().unwrap());
    let page = printed(busway_with("report --format html").arg(trace.path()).output().unwrap());
    fs::write(folder.path().join("page.html"), page + USER).unwrap();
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
    let page = printed(browser.unwrap());
    assert!(page.contains("<title>800 µs|600 µs|255|0</title>"), "{page}");
    assert!(page.contains("remove()&gt;: 500 µs, at 0 ns</output>"), "{page}");
}

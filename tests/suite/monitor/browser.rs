//! Debian's Chromium, driven through WebDriver. It can reach nothing but this machine's loopback.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use pg_cdc_tests::{Background, free_port, http_client, wait_for};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

const FLAGS: [&str; 7] = [
    "--headless",
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,900",
];

pub struct Browser {
    session: String,
    _driver: Background,
    _folder: TempDir,
}

fn post(address: &str, body: &Value) -> Result<Value> {
    let mut response = http_client().post(address).send(body.to_string())?;
    let mut answer: Value = serde_json::from_str(&response.body_mut().read_to_string()?)?;
    ensure!(response.status() == 200, "{body}: {}", answer["value"]["message"]);
    Ok(answer["value"].take())
}

impl Browser {
    pub fn open(address: &str) -> Result<Self> {
        let (port, folder) = (free_port()?, tempfile::tempdir()?);
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("TMPDIR", folder.path()).env("HOME", folder.path());
        let driver = Background(command.stdout(Stdio::null()).spawn().context("could not run chromedriver")?);
        let root = format!("http://127.0.0.1:{port}");
        wait_for("chromedriver", || Ok(http_client().get(format!("{root}/status")).call().is_ok()))?;
        let wanted = json!({"goog:chromeOptions": {"args": FLAGS}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let started = post(&format!("{root}/session"), &json!({"capabilities": {"alwaysMatch": wanted}}))?;
        let session = format!("{root}/session/{}", started["sessionId"].as_str().context("there is no session")?);
        let browser = Self { session, _driver: driver, _folder: folder };
        browser.go(address).map(|()| browser)
    }

    fn send(&self, command: &str, body: Value) -> Result<Value> {
        post(&format!("{}/{command}", self.session), &body)
    }

    pub fn go(&self, address: &str) -> Result<()> {
        self.send("url", json!({"url": address})).map(drop)
    }

    pub fn back(&self) -> Result<()> {
        self.send("back", json!({})).map(drop)
    }

    pub fn set_width(&self, width: u32) -> Result<()> {
        let screen = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.send("goog/cdp/execute", json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": screen})).map(drop)
    }

    /// The value of an expression, which may be a promise.
    pub fn evaluate(&self, expression: &str) -> Result<Value> {
        self.send("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// What a person can read in an element, with white space folded.
    pub fn text(&self, selector: &str) -> Result<String> {
        let text = self.evaluate(&format!("document.querySelector({})?.innerText", json!(selector)))?;
        Ok(text.as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// Waits until an element has all these words, and returns its text.
    pub fn see(&self, selector: &str, words: &[&str]) -> Result<String> {
        let has_all = |text: &str| words.iter().all(|word| text.contains(word));
        let waited = wait_for(&format!("{words:?} in {selector}"), || Ok(has_all(&self.text(selector)?)));
        waited.with_context(|| self.text("body").unwrap_or_default()).and_then(|()| self.text(selector))
    }

    /// Sends a command to the first element at an XPath, once there is one that takes it.
    fn use_element(&self, path: &str, command: &str, body: Value) -> Result<()> {
        let attempt = || {
            let found = self.send("element", json!({"using": "xpath", "value": path}))?;
            let id = found.as_object().and_then(|found| found.values().next()?.as_str()).context("it has no id")?;
            self.send(&format!("element/{id}/{command}"), body.clone())
        };
        wait_for(path, || Ok(attempt().is_ok())).with_context(|| self.text("body").unwrap_or_default())
    }

    /// Clicks the first link or button whose words start so.
    pub fn click(&self, words: &str) -> Result<()> {
        self.use_element(&format!("(//a | //button)[starts-with(normalize-space(), '{words}')]"), "click", json!({}))
    }

    pub fn fill(&self, name: &str, text: &str) -> Result<()> {
        let path = format!("//input[@name = '{name}']");
        self.use_element(&path, "clear", json!({}))?;
        self.use_element(&path, "value", json!({"text": text}))
    }

    pub fn press(&self, key: &str) -> Result<()> {
        let strokes = ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        self.send("actions", json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]})).map(drop)
    }

    /// The errors of scripts, and what the content security policy has refused.
    pub fn errors(&self) -> Result<Vec<Value>> {
        let entries: Vec<Value> = serde_json::from_value(self.send("se/log", json!({"type": "browser"}))?)?;
        Ok(entries.into_iter().filter(|entry| entry["source"] != "network").collect())
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = http_client().delete(&self.session).call();
    }
}

//! The `howdah` binary under test.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// What Cargo tells a running test about its package. Build scripts watch these, and would all run again.
const PACKAGE_VARIABLES: [&str; 4] = ["CARGO_MANIFEST_", "CARGO_PKG_", "CARGO_CRATE_", "CARGO_PRIMARY_"];

/// `$HOWDAH_BIN`, or else this checkout's binary, brought up to date in the profile of the caller.
pub fn howdah_binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let binary = std::env::var_os("HOWDAH_BIN").map_or_else(build, PathBuf::from);
        binary.canonicalize().unwrap_or_else(|error| panic!("cannot find {}: {error}", binary.display()))
    });
    &BINARY
}

pub fn howdah() -> Command {
    Command::new(howdah_binary())
}

/// Cargo builds a binary only for the tests of its own package, so we ask for it.
fn build() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    // Without --workspace the dependencies' features differ, and they are all built a second time.
    cargo.args(["build", "--quiet", "--workspace", "--bin", "howdah", "--message-format=json-render-diagnostics"]);
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    for (name, _) in std::env::vars_os() {
        if PACKAGE_VARIABLES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let output = cargo.current_dir(workspace).stderr(Stdio::inherit()).output().expect("cannot run cargo");
    assert!(output.status.success(), "cannot build howdah");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let executable = messages.flatten().find_map(|message| message["executable"].as_str().map(PathBuf::from));
    executable.expect("cargo built no executable")
}

//! `clearway completions`, as a shell uses it.

use std::process::Command;

/// What bash offers for the last of `words`.
fn offered(words: &str) -> String {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(clearway "$@") COMP_CWORD=$#
        _clearway clearway "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo -n "${COMPREPLY[*]}""#;
    let mut bash = Command::new("bash");
    let output = bash.args(["-c", script, env!("CARGO_BIN_EXE_clearway")]).args(words.split(' ')).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

#[test]
fn bash_completes_subcommands_and_their_options() {
    assert_eq!(["rep", "replay --capa"].map(offered), ["replay", "--capacity"]);
}

#[test]
fn each_shell_gets_a_script_and_an_unknown_one_is_bad_usage() {
    for (shell, status) in [("zsh", 0), ("fish", 0), ("elvish", 0), ("powershell", 0), ("abacus", 2)] {
        let output =
            Command::new(env!("CARGO_BIN_EXE_clearway")).args(["completions", shell]).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{shell}");
        assert_eq!(String::from_utf8_lossy(&output.stdout).contains("replay"), status == 0, "{shell}");
    }
}

//! Signals reach the command as if busway were not there.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{Child, ChildStdout, Stdio},
};

use rustix::{
    fs::{Mode, open},
    process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid},
    pty::{OpenptFlags, openpt, ptsname, unlockpt},
};

use crate::common::{busway, plain, printed};

/// Starts a script that ends by waiting, and returns once it has set its traps.
fn start(traps: &str) -> (Child, BufReader<ChildStdout>) {
    let script = format!("{traps}; echo ready; while :; do sleep 0.02; done");
    let mut child = busway()
        .args(["run", "-q", "sh", "-c", &script])
        .process_group(0)
        .stderr(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    assert_eq!(next_line(&mut stdout), "ready");
    (child, stdout)
}

fn next_line(reader: &mut impl BufRead) -> String {
    reader.lines().next().unwrap().unwrap().trim().to_owned()
}

fn send(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

#[track_caller]
fn assert_relays_then_ends(child: &mut Child, stdout: &mut impl BufRead) {
    for (signal, name) in [(Signal::USR1, "usr1"), (Signal::HUP, "hup")] {
        send(child, signal);
        assert_eq!(next_line(stdout), name);
    }
    send(child, Signal::TERM);
    assert_eq!(child.wait().unwrap().code(), Some(128 + 15));
}

#[test]
fn signals_are_relayed() {
    let (mut child, mut stdout) = start("trap 'echo usr1' USR1; trap 'echo hup' HUP");
    assert_relays_then_ends(&mut child, &mut stdout);
}

#[test]
fn the_job_stops_and_continues() {
    let (mut child, mut stdout) = start("trap 'echo cont' CONT");
    send(&child, Signal::TSTP);
    assert!(
        waitpid(Some(Pid::from_child(&child)), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped()
    );
    send(&child, Signal::CONT);
    assert_eq!(next_line(&mut stdout), "cont");
    send(&child, Signal::TERM);
    assert_eq!(child.wait().unwrap().code(), Some(128 + 15));
}

#[test]
fn killing_busway_kills_the_command() {
    let (mut child, mut stdout) = start(":");
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(stdout.read(&mut [0]).unwrap(), 0, "the pipe closes when the command is gone");
}

#[test]
fn a_signal_to_the_whole_group_arrives_once() {
    let (mut child, mut stdout) = start("trap 'echo hup' HUP; trap 'echo usr1' USR1");
    send(&child, Signal::USR1);
    assert_eq!(next_line(&mut stdout), "usr1");
    // With busway stopped, the command takes the group's signal before any second one could come.
    send(&child, Signal::STOP);
    waitpid(Some(Pid::from_child(&child)), WaitOptions::UNTRACED).unwrap();
    kill_process_group(Pid::from_child(&child), Signal::HUP).unwrap();
    assert_eq!(next_line(&mut stdout), "hup");
    send(&child, Signal::CONT);
    assert_relays_then_ends(&mut child, &mut stdout);
}

/// `timeout` moves to a group of its own, which the terminal does not signal.
#[test]
fn ctrl_c_stops_the_command_and_the_script_around_it() {
    for wrapper in ["", "timeout 60"] {
        // Closed on exec, or other tests' programs would inherit it.
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut terminal = File::from(openpt(flags).unwrap());
        unlockpt(&terminal).unwrap();
        let name = ptsname(&terminal, []).unwrap();
        let device = open(name, flags.into(), Mode::empty()).unwrap();
        let script =
            format!(r#""$0" run -q {wrapper} sh -c 'echo ready; exec sleep 60'; echo carried on"#);
        // A shell starts its background jobs, which may be these tests, with the signal ignored.
        let mut command = plain("env");
        command.args(["--default-signal=INT", "setsid", "--ctty", "bash", "-c", &script]);
        command.arg(busway().get_program());
        let mut child = command.stdin(device).stdout(Stdio::piped()).spawn().unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap());
        assert_eq!(next_line(&mut stdout), "ready");
        terminal.write_all(b"\x03").unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGINT), "{wrapper}");
    }
}

#[test]
fn a_reader_sees_the_end_of_stdout_while_the_command_runs() {
    let mut command = busway();
    command.args(["run", "-q", "sh", "-c", "exec >&-; read reply"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(child.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(child.wait().unwrap().success());
}

#[test]
fn masks_dispositions_and_descriptors_are_inherited_unchanged() {
    let state = |program: &[&str], through_busway: bool, ignored: &str| {
        let mut command = plain("env");
        command.args([&format!("--ignore-signal={ignored}"), "--block-signal=USR2"]);
        if through_busway {
            command.arg(busway().get_program()).args(["run", "-q"]);
        }
        printed(command.args(program).output().unwrap())
    };
    for program in [&["grep", "^Sig[BI]", "/proc/self/status"][..], &["ls", "/proc/self/fd"]] {
        for ignored in ["HUP", "PIPE,CHLD"] {
            assert_eq!(state(program, true, ignored), state(program, false, ignored));
        }
    }
}

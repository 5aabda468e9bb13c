//! Runs the program as if the shell had: with the same signals, standard streams and exit status.

use std::ffi::c_int;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libc::{SIGCHLD, SIGCONT, SIGKILL, SIGTSTP, SIGTTIN, SIGTTOU, sigset_t};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::interrupt::is_ignored;

/// These stop and continue a whole job, which this process is a part of.
const JOB_CONTROL: [c_int; 4] = [SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT];

/// What this process was started with. Before `main`, Rust ignores `SIGPIPE` and opens closed streams.
struct Inherited {
    blocked: sigset_t,
    ignored: Vec<c_int>,
    closed: Vec<c_int>,
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_INHERITED: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: it only asks for a descriptor's flags.
        let closed =
            (0..3).filter(|&stream| unsafe { libc::fcntl(stream, libc::F_GETFD) } < 0).collect();
        let ignored = (1..=libc::SIGRTMAX()).filter(|&signal| is_ignored(signal)).collect();
        let _ = INHERITED.set(Inherited {
            blocked: mask(libc::SIG_BLOCK, &set_of([])),
            ignored,
            closed,
        });
    }
    note
};

/// The signals that are passed on to the program. They are blocked, so that they wait for `run`.
pub struct Signals(sigset_t);

impl Signals {
    pub fn block() -> Self {
        let signals = set_of((1..=libc::SIGRTMAX()).filter(|signal| !JOB_CONTROL.contains(signal)));
        mask(libc::SIG_BLOCK, &signals);
        // SAFETY: it sets no handler. If the signal were ignored, the child's status would be lost.
        unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };
        Self(signals)
    }
}

/// It returns only if the program could not be started.
pub fn replace_this_process(mut command: Command) -> io::Error {
    restore_inherited(&mut command).exec()
}

/// Waits for the program's end, and meanwhile passes on the signals that are sent to this process.
pub fn run(mut command: Command, Signals(signals): &Signals) -> io::Result<ExitStatus> {
    let this = std::process::id() as libc::pid_t;
    // SAFETY: the closure makes only system calls. `SIGKILL` can't be passed on in any other way, and
    // a fork doesn't pass on an alarm. Zeros are a valid timer, which is off.
    unsafe {
        let [off, mut alarm]: [libc::itimerval; 2] = std::mem::zeroed();
        libc::setitimer(libc::ITIMER_REAL, &off, &mut alarm);
        command.pre_exec(move || {
            libc::setitimer(libc::ITIMER_REAL, &alarm, null_mut());
            libc::prctl(libc::PR_SET_PDEATHSIG, SIGKILL);
            if libc::getppid() == this { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        })
    };
    let mut child = restore_inherited(&mut command).spawn()?;
    let id = child.id() as libc::pid_t;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: zeros are a valid `siginfo_t`, which the wait fills in, with the sender if the code
        // is not positive. The child has not been reaped, so the id is still its own.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigwaitinfo(signals, &mut info);
            let group = libc::getpgid(id);
            let target = match info.si_code {
                _ if signal <= 0 => None,
                // A program that signals its whole group has had its own.
                ..=0 => (info.si_pid() != id).then_some(id),
                // A terminal signals its foreground group, which the program would have led.
                libc::SI_KERNEL if group == id => Some(-group),
                // Its hangup goes to the session's leader alone.
                _ => (signal == libc::SIGHUP && libc::getsid(0) == this).then_some(id),
            };
            if let Some(target) = target {
                libc::kill(target, signal);
            }
        }
    }
}

/// Ends this process by the signal that ended the program, or else gives its status.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return (status.code().unwrap_or_default() as u8).into();
    };
    // Our core file would replace the program's.
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    // SAFETY: it sets no handler, and the process is at its end.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    mask(libc::SIG_UNBLOCK, &set_of([signal]));
    // A container's first process can't be ended by its own signal.
    (128 + signal as u8).into()
}

fn restore_inherited(command: &mut Command) -> &mut Command {
    let Some(Inherited { blocked, ignored, closed }) = INHERITED.get() else { return command };
    let last_signal = libc::SIGRTMAX();
    // SAFETY: the closure makes only system calls, and nothing uses the streams after it. The handlers
    // go first, as they must not run in a forked child.
    unsafe {
        command.pre_exec(move || {
            for signal in 1..=last_signal {
                libc::signal(
                    signal,
                    if ignored.contains(&signal) { libc::SIG_IGN } else { libc::SIG_DFL },
                );
            }
            closed
                .iter()
                .for_each(|&stream| _ = libc::fcntl(stream, libc::F_SETFD, libc::FD_CLOEXEC));
            libc::sigprocmask(libc::SIG_SETMASK, blocked, null_mut());
            Ok(())
        })
    }
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    // SAFETY: zeros are an empty set, and a number that is no signal is refused.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}

/// Changes this thread's mask, and gives the earlier one.
fn mask(how: c_int, signals: &sigset_t) -> sigset_t {
    let mut before = set_of([]);
    // SAFETY: it reads one set and writes the other.
    unsafe { libc::pthread_sigmask(how, signals, &mut before) };
    before
}

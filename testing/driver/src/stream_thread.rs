//! The thread that runs a stream's work in order.

use std::{
    mem, ptr,
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

pub type Work = Arc<dyn Fn() + Send + Sync>;

/// The time at which a piece of work finished, once it has.
#[derive(Clone)]
pub struct Completion(Arc<OnceLock<Instant>>);

impl Completion {
    pub fn completed() -> Self {
        Self(Arc::new(OnceLock::from(Instant::now())))
    }

    pub fn time(&self) -> Option<Instant> {
        self.0.get().copied()
    }

    pub fn is_set(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn wait(&self) {
        self.0.wait();
    }
}

pub struct StreamThread {
    queue: mpsc::Sender<(Vec<Completion>, Work, Completion)>,
    pub last: Completion,
}

impl StreamThread {
    pub fn new(seed: u64) -> Self {
        let (queue, items) = mpsc::channel::<(Vec<Completion>, Work, Completion)>();
        thread::spawn(move || {
            // SAFETY: the set is a local.
            unsafe {
                let mut all = mem::zeroed();
                libc::sigfillset(&mut all);
                libc::sigdelset(&mut all, libc::SIGSEGV);
                libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
            }
            let mut random = fastrand::Rng::with_seed(seed);
            for (after, work, done) in items {
                after.iter().for_each(Completion::wait);
                // An occasional pause is long enough for the host to fill busway's whole staging
                // buffer.
                match random.u8(..64) {
                    0 => thread::sleep(Duration::from_millis(8)),
                    1..16 => thread::sleep(Duration::from_micros(random.u64(..300))),
                    _ => {}
                }
                work();
                done.0.get_or_init(Instant::now);
            }
        });
        Self { queue, last: Completion::completed() }
    }

    pub fn push(&mut self, after: Vec<Completion>, work: Work) -> Completion {
        self.last = Completion(Arc::default());
        self.queue.send((after, work, self.last.clone())).unwrap();
        self.last.clone()
    }
}

pub fn sleep_while(condition: impl Fn() -> bool) {
    while condition() {
        thread::sleep(Duration::from_micros(200));
    }
}

//! The library that `gpuferry exec` preloads. It wraps some of the CUDA driver's functions, and hands
//! their arguments to `gpuferry::interposition`, which holds the policy.
//!
//! Every child process loads it, so it has no initialiser, and does nothing until the program calls CUDA.

mod calls;
mod dlsym;
mod driver;
mod entry_points;
mod mremap;
mod names;
mod process;

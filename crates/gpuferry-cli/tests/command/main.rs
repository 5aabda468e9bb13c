//! The command, as a user runs it, on the device that `GPUFERRY_DEVICE` chooses.

mod bench;
mod files;
mod load;
mod refusals;
mod run;
mod shell;
mod views;

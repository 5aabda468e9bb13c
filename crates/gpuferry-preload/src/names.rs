//! Makes a kernel's symbol readable.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use cpp_demangle::{DemangleOptions, Symbol};

/// Demangling takes longer than a launch, so each thread keeps its results.
pub(crate) fn demangle(symbol: &str) -> Arc<str> {
    const MOST_NAMES: usize = 4096;
    thread_local!(static NAMES: RefCell<HashMap<String, Arc<str>>> = RefCell::default());
    let anew = || -> Arc<str> {
        let options = DemangleOptions::new().no_params().no_return_type();
        let parsed = Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
        let name = parsed.and_then(|parsed| parsed.demangle_with_options(&options).ok());
        name.as_deref().unwrap_or(symbol).into()
    };
    let remembered = NAMES.try_with(|names| {
        let mut names = names.borrow_mut();
        if names.len() >= MOST_NAMES {
            names.clear();
        }
        names.entry(symbol.into()).or_insert_with(anew).clone()
    });
    remembered.unwrap_or_else(|_| anew())
}

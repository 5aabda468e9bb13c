//! Copies runs that lie anywhere. Each begins with a cache miss and often a page walk, so the loop
//! asks for the runs that come later.

use std::ptr::{copy_nonoverlapping, with_exposed_provenance_mut as pointer};

use super::converter::Converter;
use super::lines::{self, LINE};
use super::rows::{self, LINES_AHEAD, LONG_RUN, WIDE};
use super::stores::StorePolicy;
use super::vectors::InstructionSet;
use crate::layout::Conversion;

/// Each run is its addresses by side, and its bytes as `conversion` counts them.
///
/// # Safety
/// As for [`block`](super::block), of all runs together.
pub(crate) unsafe fn runs(
    runs: impl Iterator<Item = ([usize; 2], usize)> + Clone,
    conversion: Option<Conversion>,
    stores: StorePolicy,
) {
    let (mut converter, mut later_runs) = (conversion.map(Converter::new), runs.clone());
    let mut lines_ahead = 0;
    // Nothing earlier has asked for the first ones.
    for (addresses, bytes) in later_runs.by_ref() {
        addresses.into_iter().for_each(|address| lines::prefetch(pointer(address)));
        lines_ahead += bytes.div_ceil(LINE);
        if lines_ahead >= LINES_AHEAD {
            break;
        }
    }
    for (addresses, bytes) in runs {
        let later = later_runs.next().map_or(addresses, |(later, _)| later).map(pointer::<u8>);
        let [source, destination] = addresses.map(pointer::<u8>);
        // SAFETY: the caller's promise, and each loop gets the widths that it takes.
        unsafe {
            match (&mut converter, bytes) {
                (Some(converter), _) => {
                    converter.convert([source, later[0]], destination, bytes, stores)
                }
                (None, ..WIDE) => {
                    lines::prefetch(later[0]);
                    lines::prefetch(later[0].wrapping_add(bytes - 1));
                    lines::prefetch_to_write(later[1]);
                    copy_nonoverlapping(source, destination, bytes);
                }
                (None, WIDE..LONG_RUN) => {
                    rows::wide_row([source, destination], later, bytes, stores)
                }
                (None, _) => InstructionSet::best().copy(source, destination, bytes, stores),
            }
        }
    }
    if stores == StorePolicy::NonTemporal {
        lines::store_fence();
    }
}

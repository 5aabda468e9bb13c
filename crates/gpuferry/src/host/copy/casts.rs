//! The loops that turn elements of one type into another. The compiler makes each a vector loop for
//! every instruction set. `convert` in `repack.cu` gives the same bits.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use tinyvec::ArrayVec;

use super::vectors::InstructionSet;
use crate::element::{Bool, ElementType};
use crate::layout::Conversion;

/// Reads so many elements at the first address, and writes their results at the second.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`] of their bytes. Neither side need be aligned.
pub(super) type Cast = unsafe fn(*const u8, *mut u8, usize);

/// The loops that make up a conversion, in their order. There is at least one.
pub(super) fn casts(conversion: &Conversion, set: InstructionSet) -> ArrayVec<[Option<Cast>; 5]> {
    use ElementType as T;
    let ([stored, to], mut all) = (conversion.types, ArrayVec::new());
    let mut add = |cast: Cast| all.push(Some(cast));
    let swap = |side: usize| match conversion.types[side].bytes() {
        _ if !conversion.swapped[side] => None,
        2 => Some(cast::<u16, Swapped<u16>>(set)),
        4 => Some(cast::<u32, Swapped<u32>>(set)),
        8 => Some(cast::<u64, Swapped<u64>>(set)),
        _ => None,
    };
    swap(0).into_iter().for_each(&mut add);
    let (widen, from) = match stored {
        T::Bool => (Some(cast::<u8, Bool>(set)), T::U8),
        T::F16 => (Some(f16_to_f32 as Cast), T::F32),
        T::Bf16 => (Some(cast::<bf16, f32>(set)), T::F32),
        _ => (None, stored),
    };
    widen.into_iter().for_each(&mut add);
    if let T::F16 | T::Bf16 = to {
        match from {
            T::F32 | T::F64 => {}
            T::U64 => add(cast::<u64, RoundedToOdd<f64>>(set)),
            T::I64 => add(cast::<i64, RoundedToOdd<f64>>(set)),
            T::U32 | T::I32 => add(between_numbers(from, T::F64, set)),
            _ => add(between_numbers(from, T::F32, set)),
        }
        if let T::U32 | T::I32 | T::U64 | T::I64 | T::F64 = from {
            add(cast::<f64, RoundedToOdd<f32>>(set));
        }
        add(if to == T::F16 { f32_to_f16 } else { cast::<f32, bf16>(set) });
    } else if from != to {
        add(between_numbers(from, to, set));
    }
    swap(1).into_iter().for_each(&mut add);
    all
}

/// Matches the types that the processor computes with, and calls each `$name` in `$body`.
macro_rules! with_number {
    ($element:expr, $name:ident => $body:expr, $other:expr) => {
        with_number!($element, $name => $body, $other;
            U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64)
    };
    ($element:expr, $name:ident => $body:expr, $other:expr; $($variant:ident $number:ty),*) => {
        match $element {
            $(ElementType::$variant => {
                type $name = $number;
                $body
            })*
            _ => $other,
        }
    };
}

/// `to` may be a boolean too.
fn between_numbers(from: ElementType, to: ElementType, set: InstructionSet) -> Cast {
    with_number!(
        from,
        S => with_number!(to, D => cast::<S, D>(set), cast::<S, Bool>(set)),
        unreachable!("the other types are widened first")
    )
}

fn cast<S: Copy, D: CastFrom<S>>(set: InstructionSet) -> Cast {
    match set {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => avx512::<S, D>,
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => avx2::<S, D>,
        InstructionSet::Baseline => each::<S, D>,
    }
}

/// # Safety
/// As for [`Cast`].
#[inline(always)]
unsafe fn each<S: Copy, D: CastFrom<S>>(source: *const u8, destination: *mut u8, count: usize) {
    let (source, destination) = (source.cast::<S>(), destination.cast::<D>());
    for index in 0..count {
        // SAFETY: the caller's promise, and any bytes are a valid number.
        unsafe {
            destination.add(index).write_unaligned(D::cast(source.add(index).read_unaligned()));
        }
    }
}

/// # Safety
/// As for [`Cast`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn avx2<S: Copy, D: CastFrom<S>>(source: *const u8, destination: *mut u8, count: usize) {
    // SAFETY: the caller's promise.
    unsafe { each::<S, D>(source, destination, count) }
}

/// # Safety
/// As for [`Cast`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
unsafe fn avx512<S: Copy, D: CastFrom<S>>(source: *const u8, destination: *mut u8, count: usize) {
    // SAFETY: the caller's promise.
    unsafe { each::<S, D>(source, destination, count) }
}

/// `half` has the processor's own instructions for these two, which it uses on aligned slices.
///
/// # Safety
/// As for [`Cast`].
unsafe fn f16_to_f32(source: *const u8, destination: *mut u8, count: usize) {
    let (halves, floats) = (source.cast::<f16>(), destination.cast::<f32>());
    // SAFETY: the caller's promise, and the slices are aligned and initialised.
    unsafe {
        if !(halves.is_aligned() && floats.is_aligned()) {
            return each::<f16, f32>(source, destination, count);
        }
        floats.write_bytes(0, count);
        from_raw_parts(halves, count).convert_to_f32_slice(from_raw_parts_mut(floats, count));
    }
}

/// # Safety
/// As for [`Cast`].
unsafe fn f32_to_f16(source: *const u8, destination: *mut u8, count: usize) {
    let (floats, halves) = (source.cast::<f32>(), destination.cast::<f16>());
    // SAFETY: as in `f16_to_f32`.
    unsafe {
        if !(halves.is_aligned() && floats.is_aligned()) {
            return each::<f32, f16>(source, destination, count);
        }
        halves.write_bytes(0, count);
        from_raw_parts_mut(halves, count).convert_from_f32_slice(from_raw_parts(floats, count));
    }
}

trait CastFrom<S> {
    fn cast(value: S) -> Self;
}

/// A number with its bytes in reverse order.
#[repr(transparent)]
struct Swapped<T>(T);

/// A float that was rounded towards zero, and whose last bit was set if that changed it. Rounding
/// it again, to at least two bits fewer, gives what rounding the first number would have.
#[repr(transparent)]
struct RoundedToOdd<T>(T);

macro_rules! casts {
    ($(|$value:ident: $from:ty| -> $to:ty $body:block)*) => {$(
        impl CastFrom<$from> for $to {
            #[inline(always)]
            fn cast($value: $from) -> Self $body
        }
    )*};
}

/// Those that `as` does well, and the one to a boolean.
macro_rules! plain_casts {
    ($($from:ty),* => $to:tt) => {$(plain_casts!(@each $from => $to);)*};
    (@each $from:ty => [$($to:ty),*]) => {
        casts!($(|value: $from| -> $to { value as $to })*);
        casts!(|value: $from| -> Bool { Bool(u8::from(value != <$from>::default())) });
    };
}

/// These give what `as` does, which the compiler makes no vector loop of.
macro_rules! saturating_casts {
    ($from:ty => $($to:ty),*) => {casts!($(|value: $from| -> $to {
        if value >= <$to>::MAX as $from {
            <$to>::MAX
        } else if value > <$to>::MIN as $from {
            // SAFETY: it lies between the limits, so it is finite and its whole part fits.
            unsafe { value.to_int_unchecked() }
        } else if value.is_nan() {
            0
        } else {
            <$to>::MIN
        }
    })*);};
}
plain_casts!(u8, u16, u32, u64, i8, i16, i32, i64 => [u8, u16, u32, u64, i8, i16, i32, i64, f32, f64]);
plain_casts!(f32, f64 => [f32, f64]);
saturating_casts!(f32 => u8, u16, u32, u64, i8, i16, i32, i64);
saturating_casts!(f64 => u8, u16, u32, u64, i8, i16, i32, i64);
casts! {
    |value: u16| -> Swapped<u16> { Self(value.swap_bytes()) }
    |value: u32| -> Swapped<u32> { Self(value.swap_bytes()) }
    |value: u64| -> Swapped<u64> { Self(value.swap_bytes()) }
    |value: f16| -> f32 { value.to_f32() }
    |value: f32| -> f16 { f16::from_f32(value) }
    // `half` would change the bits of some NaNs in these two, which ml_dtypes gives otherwise.
    |value: bf16| -> f32 { f32::from_bits(u32::from(value.to_bits()) << 16) }
    |value: f32| -> bf16 {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        let quiet_nan = bits & 1 << 31 | 0x7fc0 << 16;
        bf16::from_bits((if value.is_nan() { quiet_nan } else { rounded } >> 16) as u16)
    }
    |value: f64| -> RoundedToOdd<f32> {
        let nearest = value as f32;
        let is_inexact = f64::from(nearest) != value;
        let is_too_far = f64::from(nearest).abs() > value.abs();
        Self(f32::from_bits(nearest.to_bits().wrapping_sub(is_too_far.into()) | u32::from(is_inexact)))
    }
    |value: u64| -> RoundedToOdd<f64> {
        const LOW_BITS: u64 = u64::MAX >> f64::MANTISSA_DIGITS;
        let odd = (value | ((value & LOW_BITS) + LOW_BITS)) & !LOW_BITS;
        Self(if value >> f64::MANTISSA_DIGITS == 0 { value } else { odd } as f64)
    }
    |value: i64| -> RoundedToOdd<f64> {
        let Self(magnitude) = Self::cast(value.unsigned_abs());
        Self(if value < 0 { -magnitude } else { magnitude })
    }
}

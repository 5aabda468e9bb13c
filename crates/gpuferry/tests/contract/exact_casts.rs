//! What a conversion has to give, bit for bit, worked out with integers alone.

use gpuferry::ElementType::{self, *};

pub const TYPES: [ElementType; 13] =
    [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, Bf16, F32, F64];

#[derive(Clone, Copy)]
enum Magnitude {
    /// A whole number times a power of two.
    Finite(u64, i32),
    Infinite,
    /// With its payload in the highest bits.
    Nan(u64),
}
use Magnitude::{Finite, Infinite, Nan};

/// The number of bits in a float's fraction, and the bias of its exponent.
fn float_format(element: ElementType) -> Option<(u32, i32)> {
    match element {
        F16 => Some((10, 15)),
        Bf16 => Some((7, 127)),
        F32 => Some((23, 127)),
        F64 => Some((52, 1023)),
        _ => None,
    }
}

fn width(element: ElementType) -> u32 {
    8 * element.bytes() as u32
}

fn is_signed(element: ElementType) -> bool {
    !matches!(element, Bool | U8 | U16 | U32 | U64)
}

pub fn cast(bits: u64, from: ElementType, to: ElementType) -> u64 {
    let (is_negative, magnitude) = decode(bits, from);
    let (sign, mask) = (u64::from(is_negative) << (width(to) - 1), u64::MAX >> (64 - width(to)));
    match (to, float_format(to), magnitude) {
        _ if from == to => bits,
        (Bool, ..) => u64::from(!matches!(magnitude, Finite(0, _))),
        (F32, _, Nan(_)) if from == Bf16 => bits << 16,
        (Bf16, _, Nan(_)) => sign | 0x7fc0,
        (_, Some(format), _) => sign | encode(magnitude, format),
        (_, None, Nan(_)) => 0,
        (_, None, _) => {
            let whole = match magnitude {
                Finite(number, power @ ..0) => i128::from(number) >> (-power).min(127),
                Finite(number, power @ 0..64) => i128::from(number) << power,
                _ => i128::MAX,
            };
            let (whole, most) = (if is_negative { -whole } else { whole }, i128::from(mask));
            let [least, most] = if is_signed(to) { [!(most >> 1), most >> 1] } else { [0, most] };
            (if float_format(from).is_some() { whole.clamp(least, most) } else { whole }) as u64
                & mask
        }
    }
}

fn decode(bits: u64, from: ElementType) -> (bool, Magnitude) {
    let (is_negative, unused) =
        (is_signed(from) && bits >> (width(from) - 1) == 1, 64 - width(from));
    let Some((fraction_bits, bias)) = float_format(from) else {
        let number = if is_negative { bits.wrapping_neg() << unused >> unused } else { bits };
        return (is_negative, Finite(if from == Bool { number.min(1) } else { number }, 0));
    };
    let (fraction, highest) = (bits & ((1 << fraction_bits) - 1), 2 * bias + 1);
    let magnitude = match (bits >> fraction_bits) as i32 & highest {
        0 => Finite(fraction, 1 - bias - fraction_bits as i32),
        exponent if exponent < highest => {
            Finite(fraction | 1 << fraction_bits, exponent - bias - fraction_bits as i32)
        }
        _ if fraction == 0 => Infinite,
        _ => Nan(fraction << (64 - fraction_bits)),
    };
    (is_negative, magnitude)
}

fn encode(magnitude: Magnitude, (fraction_bits, bias): (u32, i32)) -> u64 {
    let infinity = (2 * bias as u64 + 1) << fraction_bits;
    let (number, power) = match magnitude {
        Finite(0, _) => return 0,
        Finite(number, power) => (u128::from(number), power),
        Infinite => return infinity,
        Nan(payload) => return infinity | (payload | 1 << 63) >> (64 - fraction_bits),
    };
    let exponent = (number.ilog2() as i32 + power).clamp(1 - bias, bias + 1);
    let rounded = match (exponent - fraction_bits as i32 - power).min(100) {
        _ if exponent > bias => return infinity,
        dropped @ ..=0 => number << -dropped,
        dropped => (number + (1 << (dropped - 1)) - 1 + (number >> dropped & 1)) >> dropped,
    };
    // The leading bit adds one to the exponent, and a carry another.
    (((exponent + bias - 1) as u64) << fraction_bits) + rounded as u64
}

/// Bit patterns of which many lie next to a tie or to a limit of another type.
pub fn awkward(element: ElementType, rng: &mut fastrand::Rng) -> u64 {
    let (low, unused) = (rng.u32(..width(element)), 64 - width(element));
    let mut bits = [rng.u64(..), 0][usize::from(rng.u8(..4) == 0)];
    match float_format(element) {
        Some((fraction_bits, bias)) if rng.u8(..4) > 0 => {
            let exponent = (bias + rng.i32(-152..130)).clamp(0, 2 * bias + 1) as u64;
            bits = bits & !((2 * bias as u64 + 1) << fraction_bits) | exponent << fraction_bits;
        }
        Some(_) => {}
        None => bits = (bits as i64 >> rng.u32(..64)) as u64,
    }
    (bits >> low << low).wrapping_add_signed(rng.i64(-1..=1)) << unused >> unused
}

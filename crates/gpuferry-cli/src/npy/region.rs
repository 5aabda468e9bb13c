//! The value of `--region`: an index as NumPy takes it, of slices, numbers and `...`.

use std::fmt;
use std::num::IntErrorKind;
use std::str::FromStr;

use anyhow::{Result, ensure};

use super::header::shape_text;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    text: String,
    terms: Vec<Term>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Term {
    Slice { start: Option<i64>, stop: Option<i64>, step: i64 },
    Index(i64),
    Ellipsis,
}

const WHOLE: Term = Term::Slice { start: None, stop: None, step: 1 };

/// The indices that a region takes along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pick {
    /// 0 if there are none.
    pub first: usize,
    pub count: usize,
    /// 1 unless there are several.
    pub step: isize,
    /// A plain number leaves no axis in the result.
    pub keeps_axis: bool,
}

impl FromStr for Region {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // In NumPy these could be the index's own brackets or a list's, which pick different elements.
        if text.contains(['[', ']']) {
            return Err("lists of indices aren't supported; give what stands between an index's brackets, as in 10:50,:,::2".into());
        }
        let terms =
            text.strip_suffix(',').unwrap_or(text).split(',').map(|term| parse_term(term.trim()));
        let terms = terms.collect::<Result<Vec<_>, _>>()?;
        if terms.iter().filter(|&&term| term == Term::Ellipsis).count() > 1 {
            return Err("`...` stands for all the other axes, so use it once at most".into());
        }
        Ok(Self { text: text.into(), terms })
    }
}

fn parse_term(term: &str) -> Result<Term, String> {
    let malformed = || {
        let problem = if term.is_empty() {
            "an axis has nothing".into()
        } else {
            format!("`{term}` is no slice")
        };
        format!("{problem}; give each axis START:STOP:STEP or a number, as in 10:50,:,::2")
    };
    let number = |text: &str| match text.trim() {
        "" | "None" => Ok(None),
        // Slices are clamped, however far out they lie.
        text => {
            text.parse().map(Some).or_else(|error: std::num::ParseIntError| match error.kind() {
                IntErrorKind::PosOverflow | IntErrorKind::NegOverflow
                    if text[1..].bytes().all(|byte| byte.is_ascii_digit()) =>
                {
                    Ok(Some(if text.starts_with('-') { i64::MIN } else { i64::MAX }))
                }
                _ => Err(malformed()),
            })
        }
    };
    if term == "..." {
        return Ok(Term::Ellipsis);
    }
    match term.split(':').map(number).collect::<Result<Vec<_>, _>>()?[..] {
        [Some(index)] => Ok(Term::Index(index)),
        [_, _, Some(0)] => Err(format!("the step of `{term}` is 0; use any other")),
        [start, stop] => Ok(Term::Slice { start, stop, step: 1 }),
        [start, stop, step] => Ok(Term::Slice { start, stop, step: step.unwrap_or(1) }),
        _ => Err(malformed()),
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Region {
    /// What it takes along each axis of `shape`.
    pub fn picks(&self, shape: &[usize]) -> Result<Vec<Pick>> {
        let ellipsis = self.terms.iter().position(|&term| term == Term::Ellipsis);
        let named = self.terms.len() - usize::from(ellipsis.is_some());
        ensure!(
            named <= shape.len(),
            "it names more axes than shape {} has, {named} against {}; leave some out",
            shape_text(shape),
            shape.len()
        );
        let (front, back) = self.terms.split_at(ellipsis.unwrap_or(named));
        let terms =
            [front, &vec![WHOLE; shape.len() - named], back.get(1..).unwrap_or_default()].concat();
        let pick = |(axis, (term, &extent)): (usize, (Term, &usize))| {
            let len = extent as i128;
            let from_start = |index: i64| i128::from(index) + if index < 0 { len } else { 0 };
            match term {
                Term::Slice { start, stop, step } => {
                    let (step, ends) =
                        (i128::from(step), if step > 0 { [0, len] } else { [len - 1, -1] });
                    let clamp =
                        |index| from_start(index).clamp(ends[0].min(ends[1]), ends[0].max(ends[1]));
                    let (first, end) = (start.map_or(ends[0], clamp), stop.map_or(ends[1], clamp));
                    let count = ((end - first + step - step.signum()) / step).max(0) as usize;
                    let (first, step) =
                        (if count > 0 { first } else { 0 }, if count > 1 { step } else { 1 });
                    Ok(Pick { first: first as usize, count, step: step as isize, keeps_axis: true })
                }
                Term::Index(index) => {
                    ensure!(
                        (0..len).contains(&from_start(index)),
                        "axis {axis} of shape {} has no index {index}; check it, or use a slice",
                        shape_text(shape)
                    );
                    Ok(Pick {
                        first: from_start(index) as usize,
                        count: 1,
                        step: 1,
                        keeps_axis: false,
                    })
                }
                Term::Ellipsis => unreachable!("it was replaced"),
            }
        };
        terms.into_iter().zip(shape).enumerate().map(pick).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_follow_pythons_rules() {
        for (text, expected) in [
            (":", &[0, 1, 2, 3, 4][..]),
            (" 1 : -1 , ", &[1, 2, 3]),
            ("::-2", &[4, 2, 0]),
            ("-99:99:3", &[0, 3]),
            ("99:-99:-4", &[4, 0]),
            ("3:0:-1", &[3, 2, 1]),
            ("-99::-1", &[]),
            ("3:1", &[]),
            ("...,-1", &[4]),
            ("None:+2:", &[0, 1]),
            ("::-99999999999999999999", &[4]),
            (":99999999999999999999", &[0, 1, 2, 3, 4]),
        ] {
            let Pick { first, count, step, .. } =
                text.parse::<Region>().unwrap().picks(&[5]).unwrap()[0];
            let indices = Vec::from_iter((0..count as isize).map(|at| first as isize + at * step));
            assert_eq!(indices, expected, "{text}");
        }
    }

    #[test]
    fn lists_and_what_numpy_refuses_are_refused() {
        for text in [
            "",
            ",",
            "1,,2",
            "1:2:3:4",
            "::0",
            "a",
            "1.5:",
            "...,...",
            "None",
            "[1,2]",
            "99999999999999999999x:",
        ] {
            assert!(text.parse::<Region>().is_err(), "{text}");
        }
        for text in ["5", "-6", ":,:", "0,...,0"] {
            assert!(text.parse::<Region>().unwrap().picks(&[5]).is_err(), "{text}");
        }
    }
}

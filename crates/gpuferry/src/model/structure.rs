//! The structure of a nested checkpoint, and its form in the file's metadata. `docs/reference/models.md`
//! describes that form.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::header::brief;
use crate::error::quoted;

/// Metadata with this prefix is ours.
pub(super) const RESERVED_PREFIX: &str = "gpuferry.checkpoint";
const VERSION_KEY: &str = "gpuferry.checkpoint.version";
const STRUCTURE_KEY: &str = "gpuferry.checkpoint.structure";
const VERSION: &str = "1";

/// How a [`Checkpoint`](crate::Checkpoint)'s tensors are nested, with the plain values among them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Structure {
    /// No value, as Python's `None`.
    Null,
    /// True or false.
    Bool(bool),
    /// A whole number.
    Integer(i64),
    /// It is stored exactly, and may be infinite. Any NaN comes back as the usual one.
    Float(f64),
    /// A string.
    Text(String),
    /// Values in order.
    List(Vec<Structure>),
    /// Keys of any kind, each with its value, in order.
    Map(Vec<(Structure, Structure)>),
    /// The name of a tensor in the file. Tied weights name the same one.
    Tensor(String),
    /// A value with the name of the type that a language makes of it, such as a list that is a
    /// `tuple` in Python. The value can't itself be `Typed`.
    Typed(String, Box<Structure>),
}

impl Structure {
    /// Lists and maps can be nested this deeply.
    // A level takes up to three of JSON's, whose parser stops at 128.
    pub const MAX_DEPTH: usize = 40;

    /// What keeps it from describing a file that has these tensors, if anything.
    pub(super) fn check(&self, has_tensor: &impl Fn(&str) -> bool) -> Result<(), String> {
        self.check_within(Self::MAX_DEPTH, has_tensor)
    }

    fn check_within(
        &self,
        levels: usize,
        has_tensor: &impl Fn(&str) -> bool,
    ) -> Result<(), String> {
        let check = |inner: &Self| inner.check_within(levels - 1, has_tensor);
        match self {
            Self::List(_) | Self::Map(_) if levels == 0 => Err(too_deep()),
            Self::List(items) => items.iter().try_for_each(check),
            Self::Map(items) => {
                items.iter().try_for_each(|(key, value)| check(key).and_then(|()| check(value)))
            }
            Self::Tensor(name) if !has_tensor(name) => {
                Err(format!("names the tensor {}, which is missing", quoted(name)))
            }
            Self::Typed(name, value) if matches!(**value, Self::Typed(..)) => {
                Err(format!("gives a second type to a value of type {}", quoted(name)))
            }
            Self::Typed(_, value) => value.check_within(levels, has_tensor),
            _ => Ok(()),
        }
    }

    /// It has been checked.
    pub(super) fn to_metadata(&self) -> [(String, String); 2] {
        [(VERSION_KEY.into(), VERSION.into()), (STRUCTURE_KEY.into(), self.to_json().to_string())]
    }

    fn to_json(&self) -> Value {
        let object = |key: &str, value| Value::from_iter([(key, value)]);
        match self {
            Self::Null => Value::Null,
            Self::Bool(value) => json!(value),
            Self::Integer(value) => json!(value),
            // JSON has no infinity, and its parsers may round.
            Self::Float(value) => json!({"float": format!("{value:?}")}),
            Self::Text(text) => json!(text),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(items) => {
                let in_turn = items.iter().flat_map(|(key, value)| [key, value]);
                object("map", in_turn.map(Self::to_json).collect::<Value>())
            }
            Self::Tensor(name) => json!({"tensor": name}),
            Self::Typed(name, value) => {
                Value::from_iter([("type", json!(name)), ("value", value.to_json())])
            }
        }
    }

    /// `None` for a plain file. An error is the problem, with its remedy.
    pub(super) fn from_metadata(
        metadata: &BTreeMap<String, String>,
        has_tensor: &impl Fn(&str) -> bool,
    ) -> Result<Option<Self>, String> {
        let [version, text] = [VERSION_KEY, STRUCTURE_KEY].map(|key| metadata.get(key));
        let read = match (version, text) {
            (None, None) => return Ok(None),
            (Some(version), _) if version != VERSION => {
                return Err(format!(
                    "it is a checkpoint of version {}, and this gpuferry reads version {VERSION}; update gpuferry",
                    quoted(version)
                ));
            }
            (Some(_), Some(text)) => Self::from_text(text),
            _ => Err("or its version is missing".into()),
        };
        let checked = read.and_then(|structure| structure.check(has_tensor).map(|()| structure));
        checked.map(Some).map_err(|problem| {
            format!("its checkpoint structure {problem}; the file is damaged, or another program has changed it, so get it again")
        })
    }

    fn from_text(text: &str) -> Result<Self, String> {
        let json = serde_json::from_str(text).map_err(|error| match brief(&error) {
            reason if reason.starts_with("recursion limit") => too_deep(),
            reason => format!("is no JSON ({reason})"),
        })?;
        Self::from_json(json).ok_or_else(|| "holds a value of no known kind".into())
    }

    fn from_json(json: Value) -> Option<Self> {
        let all = |items: Vec<Value>| items.into_iter().map(Self::from_json);
        let mut fields = match json {
            Value::Null => return Some(Self::Null),
            Value::Bool(value) => return Some(Self::Bool(value)),
            Value::Number(value) => return value.as_i64().map(Self::Integer),
            Value::String(text) => return Some(Self::Text(text)),
            Value::Array(items) => return all(items).collect::<Option<_>>().map(Self::List),
            Value::Object(fields) => fields,
        };
        let (inner, mut others) = (fields.remove("value"), fields.into_iter());
        let (key, value) = others.next().filter(|_| others.len() == 0)?;
        match (key.as_str(), value, inner) {
            ("float", Value::String(text), None) => text.parse().ok().map(Self::Float),
            ("tensor", Value::String(name), None) => Some(Self::Tensor(name)),
            ("type", Value::String(name), Some(inner)) => {
                Some(Self::Typed(name, Self::from_json(inner)?.into()))
            }
            ("map", Value::Array(items), None) => {
                let mut items = all(items);
                let pairs = std::iter::from_fn(|| Some(items.next()?.zip(items.next().flatten())));
                pairs.collect::<Option<_>>().map(Self::Map)
            }
            _ => None,
        }
    }
}

fn too_deep() -> String {
    format!("is nested more than {} levels deep", Structure::MAX_DEPTH)
}

//! The format's types of element, and ours.
#![forbid(unsafe_code)]

use safetensors::Dtype;

use crate::element::ElementType;

const CONVERTIBLE: [(ElementType, Dtype); 13] = [
    (ElementType::Bool, Dtype::BOOL),
    (ElementType::U8, Dtype::U8),
    (ElementType::U16, Dtype::U16),
    (ElementType::U32, Dtype::U32),
    (ElementType::U64, Dtype::U64),
    (ElementType::I8, Dtype::I8),
    (ElementType::I16, Dtype::I16),
    (ElementType::I32, Dtype::I32),
    (ElementType::I64, Dtype::I64),
    (ElementType::F16, Dtype::F16),
    (ElementType::Bf16, Dtype::BF16),
    (ElementType::F32, Dtype::F32),
    (ElementType::F64, Dtype::F64),
];

pub(super) fn named(name: &str) -> Option<Dtype> {
    serde_json::from_value(name.into()).ok()
}

pub(super) fn of_element(element: ElementType) -> Dtype {
    CONVERTIBLE.iter().find(|pair| pair.0 == element).expect("the format has them all").1
}

pub(super) fn to_element(dtype: Dtype) -> Option<ElementType> {
    CONVERTIBLE.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0)
}

fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let source = vec![1u8; 9];
    stream.scope(|s| {
        s.register(&source)?;
        Ok(())
    })?;
    assert_eq!(source.len(), 9);
    Ok(())
}

fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let mut kept = Vec::new();
    let pipeline = gpuferry::Pipeline::new(&gpu).input(&[1u8]);
    pipeline.run(|chunk| Ok(kept.push(stream.download(chunk.input::<u8>(0)?)?)))?;
    assert_eq!(kept[0], [1]);
    Ok(())
}

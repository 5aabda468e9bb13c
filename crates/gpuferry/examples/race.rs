//! A kernel that gets a bare pointer races a fill. The checker names the missing wait.

use gpuferry::{Device, DeviceSelector, Error, Kernel};

fn program(waits: bool) -> gpuferry::Result<Vec<u32>> {
    // GPUFERRY_CHECK=1 does this for `Device::auto` and `Device::cpu`.
    let device = Device::builder().check_races(true).open(DeviceSelector::Cpu)?;
    let loader = device.stream_builder().name("loader").build()?;
    let worker = device.stream_builder().name("worker").build()?;
    let increment = Kernel::from_fn("increment", |call| {
        // SAFETY: the pointer is to 4 elements, and the checker stops an unordered access.
        unsafe { call.write_raw::<u32>(call.value(0)?, 4) }?.iter_mut().for_each(|x| *x += 1);
        Ok(())
    });

    let mut x = device.zeros(4)?;
    loader.fill(&mut x, 6)?;
    if waits {
        worker.wait_event(&loader.record()?)?;
    }
    // With `.write(&mut x)` gpuferry would order the kernel. A value hides the memory from it.
    // SAFETY: as above.
    unsafe { worker.launch(&increment).threads(4).value(x.device_ptr()).submit() }?;
    worker.download(&x)
}

fn main() -> gpuferry::Result<()> {
    let Err(Error::Race(race)) = program(false) else { panic!("the race was not found") };
    println!("{race}");
    assert_eq!(program(true)?, [7; 4]);
    Ok(())
}

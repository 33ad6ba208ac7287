target_sources(lesson_${lesson} PRIVATE ${lesson}/model_device.cpp)
